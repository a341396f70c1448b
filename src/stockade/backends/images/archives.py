"""An image as one file, in the form that `docker save` writes and that registries' tools and containerd read."""

import hashlib
import io
import json
import platform
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from stockade.backends.images import definition, store, trees
from stockade.protocol.wire import GUEST_ID

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_LAYER, _CONFIG = "layer.tar", "config.json"


def write(root: Path, reference: str, output: IO[bytes], command: Sequence[str] = ("python",)) -> None:
    """`output` may be a pipe."""
    with (
        tempfile.TemporaryFile(dir=store.folder()) as layer,
        tarfile.open(fileobj=output, mode="w|", bufsize=1 << 16) as archive,
    ):
        trees.pack(root, layer)
        layer.seek(0)
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
        user = f"{GUEST_ID}:{GUEST_ID}"
        config = {
            "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": {"Cmd": list(command), "User": user, "Env": [f"PATH={definition.PATH}"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": _CONFIG, "RepoTags": [reference], "Layers": [_LAYER]}]
        _add(archive, _LAYER, layer)
        _add(archive, _CONFIG, io.BytesIO(json.dumps(config).encode()))
        _add(archive, "manifest.json", io.BytesIO(json.dumps(manifest).encode()))


def _add(archive: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = content.seek(0, io.SEEK_END)
    content.seek(0)
    archive.addfile(member, content)
