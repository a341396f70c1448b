"""Only the cluster that .ci/rigs/slurm.sh starts is tested, never one that the machine happens to belong to."""

import os

from stockade import BackendUnavailable, PbsBackend, SlurmBackend
from support.engines import Variant


def in_rig(kind, **options):
    if not os.environ.get("STOCKADE_TEST_SLURM"):
        raise BackendUnavailable("this is not the test cluster. As root, use: .ci/rigs/slurm.sh start|run DIR ...")
    return kind(**options)


VARIANTS = {
    "slurm": Variant(lambda: in_rig(SlurmBackend)),
    "pbs": Variant(lambda: in_rig(PbsBackend)),
}
