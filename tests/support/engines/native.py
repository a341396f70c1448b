from support.engines import Variant

VARIANTS = {"native": Variant(lambda: "native")}
