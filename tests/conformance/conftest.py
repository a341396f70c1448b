import pytest
from support import backends


@pytest.fixture(params=backends.CHOSEN)
def backend(request):
    return backends.require(request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that needs what its backend cannot do is not skipped: it must end in the declared refusal."""
    cannot = backends.VARIANTS[item.callspec.params["backend"]].cannot
    refusals = [cannot[mark.args[0]] for mark in item.iter_markers("needs") if mark.args[0] in cannot]
    if not refusals:
        return (yield)
    with pytest.raises(refusals[0].error, match=refusals[0].message):
        yield
    return None
