"""Stockade runs an AI agent's code in a disposable sandbox, under a least-privilege policy.

The public names are listed in `_api`. They load on first use, which keeps `import stockade` quick.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[:1].isupper() or name == "analyze":
            import stockade._api as api

            globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'stockade' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
