from stockade import SandboxClosed
from support.engines import Refusal, Variant

VARIANTS = {
    # The host's memory kill can take only gVisor's kernel, and with it the whole sandbox.
    "gvisor": Variant(lambda: "gvisor", cannot={"memory_recovery": Refusal(SandboxClosed, "ran out of memory")}),
}
