import pytest
from support import backends

from stockade.backends.gvisor.backend import GvisorBackend


@pytest.fixture
def backend():
    """With no spares, every process and cgroup that appears is the test's own."""
    backends.require("gvisor")
    return GvisorBackend(spares=0)
