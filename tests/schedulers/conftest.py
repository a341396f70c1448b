import secrets
import subprocess

import pytest
from support import backends
from support.host import eventually


class Cluster:
    """Looks at the test cluster through Slurm's own commands."""

    def ask(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout

    def jobs(self, label, states="all"):
        """The numbers of the jobs that carry this label, as their account."""
        return self.ask("squeue", "-h", "-A", label, "-t", states, "-o", "%i").split()

    def job(self, label, states="all"):
        (number,) = eventually(lambda: self.jobs(label, states))
        return number

    def field(self, job, name):
        return self.ask("squeue", "-h", "-j", job, "-t", "all", "-O", f"{name}:100").strip()

    def is_clear(self, label):
        return eventually(lambda: not self.jobs(label, "pending,running,suspended,completing"))

    def preempt(self):
        """Only one job of this size fits on n2."""
        self.ask("sbatch", "-p", "main", "-w", "n2", "--mem=40G", "-o", "/dev/null", "-D", "/", "--wrap", "true")


@pytest.fixture
def cluster():
    backends.require("slurm-jobs")
    return Cluster()


@pytest.fixture
def label():
    return f"test-{secrets.token_hex(4)}"
