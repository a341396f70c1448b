from support.engines import Variant

# These make their sandboxes in another process, with no snapshot.
_IN_A_CLIENT = ("test_the_callers_", "test_output_does_not_bloat")

VARIANTS = {
    "native": Variant(lambda: "native"),
    "restored": Variant(lambda: "native", only=("threats/",), without=_IN_A_CLIENT, is_restored=True),
}
