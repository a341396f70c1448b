"""The guest's image, as a folder or inside an engine. Everything here blocks, and any process may call it any time."""

from stockade.backends.images.lookup import in_engine, rootfs

__all__ = ["in_engine", "rootfs"]
