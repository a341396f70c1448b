"""Fuzz targets for saved snapshots, the broker and a guest's own readers. None makes a socket."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from fuzz_frames import pieces
from fuzz_projects import confined, plant, scratch, tree

from stockade import Snapshot, SnapshotError
from stockade.broker import files as broker_files
from stockade.broker import sockets
from stockade.broker.calls import AT_FDCWD
from stockade.broker.folders import Folders
from stockade.guest import archive, files, names
from stockade.guest.python.jupyter import zmtp
from stockade.protocol import messages
from stockade.sandbox.snapshot import policy_of
from stockade.sandbox.state import stored


def snapshot(data):
    """The input is the description. It gets a header that fits, or the checksum would stop every change."""
    with scratch() as top:
        head = stored._HEAD.pack(stored._MAGIC, stored._VERSION, 100, len(data), zlib.crc32(data))
        (top / "s").write_bytes(data if data.startswith(b"S") else head.ljust(100, b"\0") + data)
        try:
            state, about = stored.read(f"{top}/s")
            policy = policy_of(Snapshot(state, about))
        except SnapshotError as error:
            assert str(error).isprintable()
            return
        assert all(part.start + part.size <= (top / "s").stat().st_size for part in state.parts())
        assert "".join([about.id, about.taken_at, *state.lost]).isprintable()
        assert not (policy.all_mounts or policy.allowed_domains or policy.secrets or policy.programs)


def packed_files(data):
    """The input is a tree. Raw frames could name any path, which only a sandbox's walls make safe to unpack."""
    with scratch() as top, mock.patch.multiple(files, _root=f"{top}/a", _rooted=("/workspace/",)):
        source, lines = top / "a/workspace", [line.partition("=") for line in os.fsdecode(data).split("\n")]
        plant(source, {"first": "1"})
        (top / "b").mkdir()
        for name, _, text in sorted(lines, key=lambda line: line[0][:1] == "l"):  # no file is made through a link
            path = source.joinpath(*(part for part in name[1:].split("/")[:9] if part.strip(".")))
            with contextlib.suppress(OSError, ValueError):
                if name[:1] == "l":
                    os.symlink(text.replace("/", "-").replace("..", "-"), path)
                elif name[:1] == "h":
                    os.link(source / "first", path)
                else:
                    plant(path.parent, {path.name: text.replace("\0", "\0" * 70_000, 2)})
                    path.chmod(0o700 if name[:1] == "x" else 0o600)
        lost = []
        with mock.patch.object(archive, "_SCRATCH", ("/workspace",)):
            packed = b"".join(archive._frames(messages.PackFiles(), frozenset(), lost))
        files._root = f"{top}/b"
        stream = SimpleNamespace(consumed=len, end=lambda reply: lost.extend(reply.lost))
        archive.unpack(None, stream, messages.UnpackFiles([]))
        for piece in pieces(packed, 50 + len(data) + len(packed) // 50):
            stream.on_data(piece)
        stream.on_eof()
        assert (tree(top / "b/workspace"), lost) == (tree(source), [])


def broker_path(data):
    """What the broker would open for a guest is only noted. Its check of a path is real, in a temporary folder."""
    opened, path = [], os.fsdecode(data.partition(b"\0")[0])
    noting = SimpleNamespace(**vars(os))
    noting.open = lambda name, *_, **__: opened.append(name) or 0
    noting.readlink, noting.close, noting.set_blocking = lambda _: "/dev/pts/0", bool, max
    noting.path = SimpleNamespace(isfile=lambda _: False)
    with scratch() as top:
        plant(top, {"own/d/a": "", "owner/a": ""})
        (top / "own/out").symlink_to("../owner")
        call = SimpleNamespace(path=lambda _: path, process=lambda: 7, thread=7, give=max, link=lambda _: f"{top}/own")
        family = SimpleNamespace(has=lambda pid: pid in (7, 8), supervisor=8)
        calls = broker_files.FileCalls("/root", Folders([f"{top}/own"], 1, 1), family, {})
        with mock.patch.object(broker_files, "os", noting), contextlib.suppress(OSError):
            if path != "/dev/ptmx":
                calls._open(call, AT_FDCWD, 0, os.O_RDONLY, 0)
        if whole := "/".join(opened):
            assert whole == os.path.normpath(whole) and whole != "/proc/8/environ"
            assert re.match(r"/root/dev/shm/[^/]+\Z|/proc/([78]/|[a-z]|\d+\Z)", whole), whole
        with contextlib.suppress(OSError), calls.own(call, AT_FDCWD, confined(os.fsencode(path), top)) as held:
            assert Path(os.readlink(held)).is_relative_to(top / "own")


def broker_address(data):
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            given = sockets._read_address(SimpleNamespace(read=lambda *_: data), 0, len(data), family)
            address = sockets._as_address(given, 0)
        except OSError:
            continue
        named = ipaddress.ip_address(data[4:8] if family == socket.AF_INET else data[8:24])
        named = getattr(named, "ipv4_mapped", None) or named
        assert (named.is_loopback or named.is_unspecified) and address == (named.packed, int.from_bytes(data[2:4]))
        assert sockets._as_address(address.packed(family), 0) == address


def dns(data):
    if found := names.question_in(data):
        name, question = found
        answer = names._answer(data, question, 0, "127.0.0.1")
        assert answer[:2] == data[:2] and answer[12:-16] == question == data[12 : 12 + len(question)]
        assert names.question_in(answer) is None, "two servers could answer each other for ever"
        assert len(name) == max(0, len(question) - 6) <= 253


def zeromq(data):
    def peer(incoming, size):
        unread, sent = bytearray(zmtp._GREETING + b"\4\0" + incoming), []

        def recv(most):
            piece = bytes(unread[: min(most, size)])
            del unread[: len(piece)]
            return piece

        return zmtp.Peer(SimpleNamespace(recv=recv, sendall=sent.append), b"DEALER"), sent

    def read(incoming, size):
        reader, found = peer(incoming, size)[0], []
        with contextlib.suppress(ConnectionResetError):
            while True:
                found += filter(None, [reader.receive()])
        return found

    found, (writer, sent) = read(data, 1 << 20), peer(b"", 64)
    for parts in found:
        writer.send(parts)
    assert found == read(data, 1 + len(data) % 13) == read(b"".join(sent[2:]), 64)


PART = "0" * 16
POLICY = {"memory": "1g", "workdir": "/tmp/a", "modules": ["a"], "hide": ["*.a"], "paths": ["a"], "review": "ask"}
POLICY |= {"allowed_domains": ["*"], "mounts": [{"host": "a", "guest": "a"}], "extra_packages": ["a>=1"], "cpus": 1.5}
DESCRIPTION = {
    "about": {"id": "a", "sandbox_id": "b", "taken_at": "c", "policy": POLICY, "env": {"A": "b"}, "masked": []},
    "parts": {PART: [60, 4, zlib.crc32(bytes(4))]},
    "kernels": [{"number": 0, "layers": [PART], "pids": [1], "variables": PART, "aliases": {}}],
    "files": PART,
    "exact": True,
    "build": "",
    "lost": ["\x1b"],
    "lost_if_portable": [],
    "projects": {"a": ["b", 1]},
}
FOUR, SIX = (struct.pack("H", family) + b"\0P" for family in (socket.AF_INET, socket.AF_INET6))
TARGETS = {
    "snapshot": (snapshot, [json.dumps(DESCRIPTION).encode(), stored._HEAD.pack(stored._MAGIC, 1, 42, 0, 0)]),
    "archive": (packed_files, [b"fa/b=1\0\nxbin/c=#!/a\nll=first\nha/h=\nf\xff \t=\0"]),
    "broker_path": (
        broker_path,
        [
            b"/proc/self/task/7/fdinfo/1",
            b"/proc/9/cmdline",
            b"/dev/shm/a",
            b"/proc/meminfo",
            b"out/../own/d/a",
            b"out/a",
        ],
    ),
    "broker_address": (
        broker_address,
        [FOUR + b"\x7f\0\0\1" + bytes(8), SIX + bytes(19) + b"\1", SIX + bytes(14) + b"\xff\xff\x7f\0\0\1"],
    ),
    "dns": (dns, [b"ab\1\0\0\1" + bytes(6) + b"\1A\4test\0\0\1\0\1"]),
    "zeromq": (zeromq, [b"\1\2ab\0\0\4\1c\2" + (300).to_bytes(8) + bytes(300)]),
}
