from stockade import BackendUnavailable
from support.engines import Refusal, Variant

VARIANTS = {"qemu": Variant(lambda: "qemu", cannot={"mounts": Refusal(BackendUnavailable, "cannot give `mounts`")})}
