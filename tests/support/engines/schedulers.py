"""Only the cluster that .ci/rigs/slurm.sh starts is tested, never one that the machine happens to belong to.

Loading Python in a new job takes longer than most tests do. So "slurm" and "pbs" keep one allocation, as a batch
does, and the "-jobs" variants take a job for each sandbox. So does any other process that a test starts.
"""

import copyreg
import functools
import os

from stockade import BackendUnavailable, PbsBackend, SlurmBackend
from support.engines import Variant


def with_own_jobs(kind):
    if not os.environ.get("STOCKADE_TEST_SLURM"):
        raise BackendUnavailable("this is not the test cluster. As root, use: .ci/rigs/slurm.sh start|run DIR ...")
    return kind()


@functools.cache
def with_one_allocation(kind):
    shared = with_own_jobs(kind).for_many(2)
    copyreg.pickle(kind, lambda backend: (kind, ()) if backend is shared else backend.__reduce_ex__(4))
    return shared


VARIANTS = {
    "slurm": Variant(lambda: with_one_allocation(SlurmBackend)),
    "slurm-jobs": Variant(lambda: with_own_jobs(SlurmBackend)),
    "pbs": Variant(lambda: with_one_allocation(PbsBackend)),
    "pbs-jobs": Variant(lambda: with_own_jobs(PbsBackend)),
}
