from stockade import BackendUnavailable
from support.engines import Refusal, Variant

VARIANTS = {"qemu": Variant(lambda: "qemu", {"mounts": Refusal(BackendUnavailable, "cannot give `mounts`")})}
