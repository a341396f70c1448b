import contextlib

import pytest
from support import backends
from support.engines.kubernetes import PROFILE, on_the_rig, rig

from stockade import BackendUnavailable, Sandbox


@pytest.fixture(scope="session")
def cluster():
    try:
        return rig()
    except BackendUnavailable as error:
        backends.skip_unless_it_must_work(str(error))


@pytest.fixture
def backend(cluster):
    return on_the_rig(seccomp_profile=PROFILE)


@pytest.fixture(scope="session")
def boxes(cluster):
    """Sandboxes that tests share and leave as they are, each started on first use."""
    options = {"prepared": {"seccomp_profile": PROFILE}, "stock": {}, "declared": {"network_policy_enforced": True}}
    with contextlib.ExitStack() as stack:

        class Boxes(dict):
            def __missing__(self, kind):
                self[kind] = stack.enter_context(Sandbox(backend=on_the_rig(**options[kind])))
                return self[kind]

        yield Boxes()
