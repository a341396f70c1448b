import pytest


@pytest.fixture(scope="session", autouse=True)
def stockade_home(tmp_path_factory):
    """Keeps the audit log, caches and keys of a test run out of the developer's own."""
    home = tmp_path_factory.mktemp("stockade-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCKADE_HOME", str(home))
        yield home
