"""A shared library of one function, without which `ls` and `stat` fail on the runsc of Debian 12.

That release rejects statx's AT_NO_AUTOMOUNT, which coreutils 9 always passes. The library's statx drops the flag.
It is put together here, for x86-64, since neither the host nor the image need have a compiler.
"""

import struct

FIXED_IN = 20230227

_CODE = bytes.fromhex(
    "4d89c1"  # mov r9, r8        each argument moves up by one
    "4989c8"  # mov r8, rcx
    "89d1"  # mov ecx, edx
    "80e5f7"  # and ch, 0xf7      the flags lose AT_NO_AUTOMOUNT, 0x800
    "4889f2"  # mov rdx, rsi
    "4889fe"  # mov rsi, rdi
    "bf4c010000"  # mov edi, 332  SYS_statx
    "ff25"  # jmp [rip + ...]     to libc's syscall(), which sets errno
)
_NAMES = b"\0syscall\0statx\0"

# Where each part lies in the file. The file is mapped twice: as code at 0, and as data one page higher.
_HASH, _SYMBOLS, _STRINGS, _RELOCATION, _TEXT, _DYNAMIC, _SLOT, _END = 288, 312, 384, 400, 424, 456, 600, 608
_DATA = 0x1000

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474_E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_GLOBAL_FUNCTION, _R_X86_64_GLOB_DAT = 0x12, 6


def library() -> bytes:
    segments = [
        _segment(_PT_LOAD, _READ_EXECUTE, 0, 0, _END),
        _segment(_PT_LOAD, _READ_WRITE, 0, _DATA, _END),
        _segment(_PT_DYNAMIC, _READ_WRITE, _DYNAMIC, _DATA + _DYNAMIC, _SLOT - _DYNAMIC),
        _segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0),
    ]
    # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_RELAENT, DT_STRSZ, DT_SYMENT and DT_NULL
    dynamic = {4: _HASH, 5: _STRINGS, 6: _SYMBOLS, 7: _RELOCATION, 8: 24, 9: 24, 10: len(_NAMES), 11: 24, 0: 0}
    header = struct.pack("<16sHHIQQQI6H", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, len(segments), 0, 0, 0)
    parts = {
        0: header + b"".join(segments),
        _HASH: struct.pack("<6I", 1, 3, 2, 0, 0, 0),  # one bucket, which holds only statx
        _SYMBOLS: bytes(24) + _function(b"syscall", 0) + _function(b"statx", _TEXT),
        _STRINGS: _NAMES,
        _RELOCATION: struct.pack("<QIIq", _DATA + _SLOT, _R_X86_64_GLOB_DAT, 1, 0),
        _TEXT: _CODE + struct.pack("<i", _DATA + _SLOT - (_TEXT + len(_CODE) + 4)),
        _DYNAMIC: b"".join(struct.pack("<qQ", *entry) for entry in dynamic.items()),
    }
    content = bytearray(_END)
    for offset, part in parts.items():
        content[offset : offset + len(part)] = part
    return bytes(content)


def _segment(kind: int, rights: int, offset: int, address: int, size: int) -> bytes:
    return struct.pack("<II6Q", kind, rights, offset, address, address, size, size, _DATA if kind == _PT_LOAD else 8)


def _function(name: bytes, address: int) -> bytes:
    """With no address, another library defines it."""
    return struct.pack("<IBBHQQ", _NAMES.index(name), _GLOBAL_FUNCTION, 0, bool(address), address, 0)
