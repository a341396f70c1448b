import pytest
from support import backends


@pytest.fixture(params=backends.CHOSEN)
def backend(request):
    return backends.require(request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that needs what its backend cannot do is not skipped: it must end in the declared refusal."""
    cannot = backends.VARIANTS[item.callspec.params["backend"]].cannot
    needed = [mark.args[0] for mark in item.iter_markers("needs")]
    needed += ["writable_mounts"] * ("make_writable_box" in item.fixturenames)
    refusals = [cannot[feature] for feature in needed if feature in cannot]
    if not refusals:
        return (yield)
    with pytest.raises(refusals[0].error, match=refusals[0].message):
        yield
    return None
