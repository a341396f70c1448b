"""Copies this process's memory into a file that the host gave, or puts such a copy in its place. x86-64 and glibc only.

An image holds only the pages that no file has. The process then maps itself onto it, so the next image holds only what
changed, and refers to this one as a layer.

    a page      where the rest is
    runs        of pages, from image.c
    state       registers and threads, from image.c
    regions     the steps that map everything again
    JSON        the files and layers that those steps name, and the descriptors
"""

import bisect
import ctypes
import errno
import json
import os
import signal
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stockade.guest.python.snapshots import open_files
from stockade.guest.python.snapshots.machine_code import CODE

_word = ctypes.c_ulong

# Far from anything that Linux places by itself. This terabyte is neither saved nor replaced.
_BASE, _WINDOW = 1 << 44, 1 << 40
_STATE, _ASIDE, _OUTPUT = _BASE + 0x10000, _BASE + (1 << 30), _BASE + (2 << 30)
_PAGE, _TOP = 4096, (1 << 47) - 4096
_MOST_THREADS, _MOST_RANGES, _MOST_RUNS = 1024, 4096, 65536
_READ, _WRITE, _RUN = 1, 2, 4
_SHARED, _PRIVATE, _FIXED, _ANONYMOUS, _GROWS_DOWN, _NO_RESERVE, _NO_REPLACE = 1, 2, 0x10, 0x20, 0x100, 0x4000, 0x100000
_COPY, _PROTECT = 0, (1 << 64) - 1
_MUNMAP, _MREMAP, _MADVISE, _ARCH_PRCTL, _SECCOMP, _RSEQ = 11, 25, 28, 158, 317, 334
_SHORTEST_MAPPED = 64 << 10
_ROOM_FOR_THE_REST = 1 << 20
_GUARDED_BITS = 24  # the guard knows addresses to 16 MiB
# Past these, the next image holds everything again.
_MOST_LAYERS, _MOST_PIECES, _MOST_UNUSED = 12, 4000, 64 << 20
_HEAD = struct.Struct("4Q")
_PROBLEMS = {errno.EBUSY: "a thread would not stop", errno.E2BIG: "it has too many threads or mappings"}


class _Ranges(ctypes.Structure):
    _fields_ = (("count", _word), ("each", _word * (2 * _MOST_RANGES)))


class _State(ctypes.Structure):
    _fields_ = (
        ("registers", _word * 7),
        *((name, _word) for name in ("tid_offset", "rseq_offset", "rseq_size")),
        ("signals", _word * (4 + 65 * 4)),
        ("thread_count", _word),
        ("threads", _word * (6 * _MOST_THREADS)),
        *((name, _word) for name in ("parked", "released", "file", "output", "room", "used", "main_stack")),
        ("whole", _Ranges),
        ("guarded", _Ranges),
        ("run_count", _word),
        ("runs", _word * (4 * _MOST_RUNS)),
        ("maps_size", _word),
        ("maps", ctypes.c_char * (8 << 20)),
        ("call_count", _word),
        ("calls", _word * (32 * 6)),
        ("sources", _word * (2 * _MOST_RANGES)),
        ("region_count", _word),
        ("regions", _word * (6 * 4 * _MOST_RUNS)),
        ("scratch", _word * (8192 + _MOST_THREADS)),
    )


class TooSmall(Exception):
    """Its argument is the size that the file needs."""


class Layer(NamedTuple):
    name: str
    inode: int
    start: int  # in its file
    size: int


class Saved(NamedTuple):
    size: int
    layers: list[str]
    lost: list[str]


class _Mapping(NamedTuple):
    start: int
    end: int
    rights: bytes
    offset: int
    inode: int
    path: bytes

    @property
    def protection(self) -> int:
        return (self.rights[0] != 45) * _READ | (self.rights[1] != 45) * _WRITE | (self.rights[2] != 45) * _RUN


_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_state = _State.from_address(_STATE)
_is_loaded = False
_layers: list[Layer] = []
_guarded: set[int] = set()


def _call(number: int, *arguments: int) -> int:
    if (result := int(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _load() -> None:
    global _is_loaded
    if _is_loaded:
        return
    try:
        tid_offset = (ctypes.c_uint * 3).in_dll(_libc, "_thread_db_pthread_tid")[2]
    except ValueError:
        raise OSError(errno.ENOSYS, "it needs glibc 2.34 or later") from None
    _call(
        9,
        _BASE,
        0x10000 + ctypes.sizeof(_State),
        _READ | _WRITE,
        _PRIVATE | _ANONYMOUS | _NO_RESERVE | _NO_REPLACE,
        -1,
        0,
    )
    ctypes.memmove(_BASE, CODE, len(CODE))
    _call(10, _BASE, len(CODE), _READ | _RUN)
    _state.tid_offset = tid_offset
    if hasattr(_libc, "__rseq_size") and (size := ctypes.c_uint.in_dll(_libc, "__rseq_size").value):
        _state.rseq_offset, _state.rseq_size = ctypes.c_long.in_dll(_libc, "__rseq_offset").value, max(32, size)
    _is_loaded = True


def _enter(offset: int) -> int:
    """It keeps the GIL."""
    return int(ctypes.PYFUNCTYPE(ctypes.c_long)(_BASE + offset)())


def _parse(maps: bytes) -> Iterator[_Mapping]:
    for line in maps.split(b"\n")[:-1]:
        place, rights, offset, _, inode, *path = line.split(None, 5)
        start, end = place.split(b"-")
        each = _Mapping(int(start, 16), int(end, 16), rights, int(offset, 16), int(inode), path[0] if path else b"")
        if each.start < _TOP and not _BASE <= each.start < _BASE + _WINDOW:
            yield each


def _own_maps() -> bytes:
    with open("/proc/self/maps", "rb", buffering=0) as file:
        return file.readall()


def _layer_of(mapping: _Mapping) -> Layer | None:
    for layer in _layers:
        if layer.inode == mapping.inode and layer.start <= mapping.offset < layer.start + layer.size:
            return (
                layer
                if mapping.path.startswith((b"/memfd:", b"//")) or mapping.path in (b"/", b"/ (deleted)")
                else None
            )
    return None


def _fill(table: Any, words: Sequence[int]) -> None:
    if len(words) > len(table):
        raise OSError(errno.E2BIG, _PROBLEMS[errno.E2BIG])
    table[: len(words)] = words


def save(file: int, name: str, roles: Mapping[str, tuple[int, int]]) -> Saved | dict[str, Any]:
    """Returns twice: here, and in each process that restores it, with the `news` that restore() was given."""
    _load()
    mappings = list(_parse(_own_maps()))
    layered = {each: layer for each in mappings if each.inode and (layer := _layer_of(each))}
    used, mapped = set(layered.values()), sum(each.end - each.start for each in layered)
    is_flattened = (
        len(used) >= _MOST_LAYERS
        or len(layered) > _MOST_PIECES
        or sum(each.size for each in used) > 2 * mapped + _MOST_UNUSED
    )
    whole = [each for each in mappings if (is_flattened if each in layered else each.path.endswith(b" (deleted)"))]
    madvise = ctypes.cast(_libc.madvise, ctypes.c_void_p).value or 0
    libc_text = next(each[:2] for each in mappings if each.start <= madvise < each.end)
    writable = (each for each in mappings if each.rights[1::2] == b"wp")
    _guard(
        {
            block
            for each in writable
            for block in range(each.start >> _GUARDED_BITS, ((each.end - 1) >> _GUARDED_BITS) + 1)
        },
        libc_text,
    )
    for table, ranges in (
        (_state.whole, [each[:2] for each in whole]),
        (_state.guarded, _stretches(_guarded, _GUARDED_BITS)),
    ):
        _fill(table.each, [address for each in ranges for address in each])
        table.count = len(ranges)
    descriptors, lost = open_files.describe(roles, besides=file)
    # Linux's end of the heap stays with the process. At this one sbrk fails, and malloc turns to mmap.
    ctypes.c_long.in_dll(_libc, "__curbrk").value = -1
    cwd, timer, umask = _cwd(), signal.getitimer(signal.ITIMER_REAL), os.umask(0o022)
    os.umask(umask)

    size = os.fstat(file).st_size
    _call(9, _OUTPUT, size, _READ | _WRITE, _SHARED | _FIXED, file, 0)
    _state.file, _state.output, _state.used = file, _OUTPUT, _PAGE
    _state.room = max(0, size - _ROOM_FOR_THE_REST - 2 * len(json.dumps(descriptors)))
    _state.main_stack = _word.in_dll(_libc, "__libc_stack_end").value
    try:
        result = _enter(0)
        if result == 1:
            news: dict[str, Any] = json.loads(ctypes.string_at(_STATE + _State.maps.offset, _state.maps_size))
            _layers[:] = [Layer(*each) for each in news["layers"]]
            os.umask(umask)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            return {**news, "cwd": cwd}
        if result == -errno.ENOSPC:
            raise TooSmall(
                size
                - _state.room
                + _state.used
                + 3 * _state.maps_size
                + 160 * _state.run_count
                + 2 * _ROOM_FOR_THE_REST
            )
        if result:
            raise OSError(-result, _PROBLEMS.get(-result, "its memory cannot be read"))
        regions, sources, vdso = _plan(name, {each.start for each in whole})
        notes = {
            "sources": sources,
            "vdso": vdso,
            "descriptors": descriptors,
            "guarded": sorted(_guarded),
            "libc": libc_text,
        }
        parts = (
            ctypes.string_at(_STATE, _State.threads.offset + 48 * _state.thread_count),
            regions.tobytes(),
            json.dumps(notes).encode(),
        )
        rest = b"".join(parts)
        if _state.used + len(rest) > size:
            raise OSError(errno.E2BIG, _PROBLEMS[errno.E2BIG])
        ctypes.memmove(_OUTPUT + _state.used, rest, len(rest))
        ctypes.memmove(_OUTPUT, _HEAD.pack(_state.used, *map(len, parts)), _HEAD.size)
        names = [each[1] for each in sources if each[0] == "layer"]
        _layers[:] = [
            *(each for each in _layers if each.name in names),
            Layer(name, os.fstat(file).st_ino, 0, _state.used),
        ]
        return Saved(_state.used + len(rest), names, lost)
    finally:
        _call(_MUNMAP, _OUTPUT, size)
        tables = _STATE + _State.whole.offset + _PAGE & -_PAGE
        _call(
            9,
            tables,
            _STATE + ctypes.sizeof(_State) - tables,
            _READ | _WRITE,
            _PRIVATE | _ANONYMOUS | _NO_RESERVE | _FIXED,
            -1,
            0,
        )


def keep_only(names: Sequence[str]) -> None:
    """The host has no other layers, as after a snapshot that failed. What is mapped from those is copied again."""
    _layers[:] = [each for each in _layers if each.name in names]


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _plan(name: str, whole: set[int]) -> tuple["array[int]", list[tuple[Any, ...]], dict[str, tuple[int, int]]]:
    """Six words for each region, as in image.c; the sources that they name, from 1; and Linux's own pages."""
    words = _state.runs[: 4 * _state.run_count]
    runs, starts = list(zip(*[iter(words)] * 4, strict=True)), words[::4]
    regions, vdso = array("Q"), {}
    sources: dict[tuple[Any, ...], int] = {("layer", name): 1}
    files: dict[tuple[bytes, bytes], tuple[Any, ...]] = {}
    for each in _parse(ctypes.string_at(_STATE + _State.maps.offset, _state.maps_size)):
        start, end, rights, offset, inode, path = each
        if path.startswith((b"[vdso", b"[vvar")):
            vdso[path.decode()] = start, end
            continue
        own, protection = runs[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)], each.protection
        is_mapped = [may and (inode or size >= _SHORTEST_MAPPED) for _, size, _, may in own]
        flags, source = _FIXED | _NO_RESERVE | (_SHARED if rights.endswith(b"s") else _PRIVATE), 0
        if not inode or start in whole:
            flags, offset = flags | _ANONYMOUS | _GROWS_DOWN * (start <= _state.main_stack < end), 0
        elif layer := _layer_of(each):
            source, offset = sources.setdefault(("layer", layer.name), len(sources) + 1), offset - layer.start
        else:
            kind = rights[1::2] if flags & _SHARED else b""
            files[path, kind] = files.get((path, kind)) or _file_source(os.fsdecode(path).replace("\\012", "\n"), kind)
            source = sources.setdefault(files[path, kind], len(sources) + 1)
        first = protection if all(is_mapped) else protection | _READ | _WRITE
        if not (is_mapped == [True] and own[0][1] == end - start):
            regions.extend((start, end - start, first, flags, source, offset))
        for (address, size, place, _), as_mapping in zip(own, is_mapped, strict=True):
            regions.extend((address, size, first, _FIXED | _NO_RESERVE | _PRIVATE if as_mapping else _COPY, 1, place))
        if first != protection:
            regions.extend((start, end - start, protection, _PROTECT, 0, 0))
    return regions, list(sources), vdso


def _file_source(path: str, kind: bytes) -> tuple[Any, ...]:
    """A private mapping needs the very same content. A shared one shows whatever the file holds."""
    info = os.stat(path)
    return "file", path, os.O_RDWR if kind == b"ws" else os.O_RDONLY, None if kind else (info.st_size, info.st_mtime_ns)


def restore(layers: Sequence[tuple[str, int, int, int]], roles: Mapping[str, int], news: dict[str, Any]) -> None:
    """Each layer is a name, a descriptor, and its place and size in that file; the image is the last.

    It raises while this process is still whole, ends the process after that, and otherwise returns from save().
    """
    _load()
    _, image, start, _ = layers[-1]
    place, *sizes = _HEAD.unpack(os.pread(image, _HEAD.size, start))
    rest = os.pread(image, sum(sizes), start + place)
    state, regions, notes = rest[: sizes[0]], rest[sizes[0] : -sizes[2]], json.loads(rest[-sizes[2] :])
    if len(state) > _State.parked.offset or len(regions) > _State.regions.size:
        raise OSError(errno.EINVAL, "the image is damaged")
    by_name, sources = {name: (file, start) for name, file, start, _ in layers}, [(-1, 0)]
    for kind, name, *rest_of_source in notes["sources"]:
        sources.append(by_name[name] if kind == "layer" else (_open_unchanged(name, *rest_of_source), 0))
    calls = _clearing(notes["vdso"])
    news["layers"] = [Layer(name, os.fstat(file).st_ino, start, size) for name, file, start, size in layers]
    _guard(set(notes["guarded"]), notes["libc"])

    files, news["lost"] = open_files.arrange(notes["descriptors"], roles, [file for file, _ in sources[1:]])
    _fill(
        _state.sources,
        [-1, 0, *(word for file, (_, start) in zip(files, sources[1:], strict=True) for word in (file, start)), 0],
    )
    _fill(_state.calls, [word for each in calls for word in (*each, 0, 0, 0)[:6]])
    text = json.dumps(news).encode()
    for field, content in ((_State.registers, state), (_State.regions, regions), (_State.maps, text)):
        ctypes.memmove(_STATE + field.offset, content, len(content))
    _state.call_count, _state.region_count, _state.maps_size = len(calls), len(regions) // 48, len(text)
    _enter(128)


def _open_unchanged(path: str, flags: int, identity: list[int] | None) -> int:
    try:
        info = os.fstat(file := os.open(path, flags))
    except OSError as error:
        raise OSError(error.errno, f"{path} cannot be opened here") from None
    if identity and identity != [info.st_size, info.st_mtime_ns]:
        raise OSError(errno.ESTALE, f"{path} has changed")
    return file


def _clearing(vdso: Mapping[str, Sequence[int]]) -> list[tuple[int, ...]]:
    """The calls that unmap all of this process, and move Linux's own pages to where the image's libc looks for them."""
    maps = _own_maps()
    lines = [line + b"\n" for line in maps.split(b"\n") if line.endswith(b"]") and b"[v" in line]
    own = {each.path.decode(): each for each in _parse(b"".join(lines))}
    if {name: each.end - each.start for name, each in own.items()} != {
        name: end - start for name, (start, end) in vdso.items()
    }:
        raise OSError(errno.ENOEXEC, "it was made under another Linux")
    moves = [
        (each.start, _ASIDE + (index << 20), vdso[name][0], each.end - each.start)
        for index, (name, each) in enumerate(own.items())
    ]
    tls = _word()
    _call(_ARCH_PRCTL, 0x1003, ctypes.addressof(tls))
    rseq = (tls.value + _state.rseq_offset) % (1 << 64)
    return [
        *([(_RSEQ, rseq, _state.rseq_size, 1, 0x53053053)] if _state.rseq_size else []),
        *((_MREMAP, here, size, size, 3, aside) for here, aside, _, size in moves),
        (_MUNMAP, 0, _BASE),
        (_MUNMAP, _BASE + _WINDOW, _TOP - _BASE - _WINDOW),
        *((_MREMAP, aside, size, size, 3, there) for _, aside, there, size in moves),
    ]


def _stretches(blocks: set[int], bits: int) -> list[tuple[int, int]]:
    starts = sorted(each for each in blocks if each - 1 not in blocks)
    ends = sorted(each + 1 for each in blocks if each + 1 not in blocks)
    return [(start << bits, end << bits) for start, end in zip(starts, ends, strict=True)]


def _guard(blocks: set[int], libc_text: Sequence[int]) -> None:
    """On a file's mapping, mremap and MADV_DONTNEED would give old data where an allocator counts on zeros.

    This has both fail there, which allocators allow for. It tells this process's calls by where libc lies, since every
    program that the process starts inherits it.
    """
    if not (new := blocks - _guarded):
        return
    load, recall, store, to_x, add, shift_left, shift_right = 0x20, 0x60, 0x02, 0x07, 0x0C, 0x64, 0x74
    if_equal, if_above, if_at_least, give, recall_x = 0x15, 0x25, 0x35, 0x06, 0x61
    allow = (give, 0, 0, 0x7FFF_0000)

    def in_blocks(offset: int) -> list[tuple[int, int, int, int]]:
        high = [(load, 0, 0, offset + 4), (shift_left, 0, 0, 32 - _GUARDED_BITS), (to_x, 0, 0, 0)]
        return [*high, (load, 0, 0, offset), (shift_right, 0, 0, _GUARDED_BITS), (add, 0, 0, 0)]

    first, last = libc_text[0] >> _GUARDED_BITS, libc_text[1] >> _GUARDED_BITS
    program = [
        (load, 0, 0, 0),
        (if_equal, 4, 0, _MREMAP),
        (if_equal, 0, 2, _MADVISE),
        (load, 0, 0, 32),
        (if_equal, 1, 0, 4),
        allow,
    ]
    program += [*in_blocks(8), (if_at_least, 0, 1, first), (if_above, 0, 1, last), allow]
    program += [*in_blocks(16), (store, 0, 0, 0), *in_blocks(24), (recall_x, 0, 0, 0), (add, 0, 0, 0), (store, 0, 0, 1)]
    for start, end in _stretches(new, 0):  # the call ends at most one block after the sum of its start and length
        program += [(recall, 0, 0, 0), (if_at_least, 3, 0, end), (recall, 0, 0, 1), (if_at_least, 0, 1, start - 1)]
        program.append((give, 0, 0, 0x5_0000 | errno.ENOMEM))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in (*program, allow)))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) + 1, ctypes.addressof(code)))
    if _call(_SECCOMP, 1, 1, ctypes.addressof(header)):  # for every thread
        raise OSError(errno.EBUSY, "a thread has a system call filter of its own")
    _guarded.update(new)
