"""Compiles image.c with the pinned compiler, and prints the module that carries it. See `make machine-code`."""

import struct
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src/stockade/guest/python/snapshots/image.c"
LAYOUT = """SECTIONS {
    . = 0x100000000000;
    .text : { KEEP(*(.text.entry)) *(.*text* .*rodata*) }
    /DISCARD/ : { *(.eh_frame* .comment) }
}"""
FLAGS = """
    -target x86_64-freestanding-none -mcpu=x86_64 -Os -g0 -mcmodel=large -ffreestanding -nostdlib -static
    -fno-stack-protector -fno-sanitize=all -fno-asynchronous-unwind-tables -fno-jump-tables -Wall -Wextra -Werror
"""


def text_of(program):
    """The one section that has instructions."""
    (table,), (size, count) = struct.unpack_from("Q", program, 40), struct.unpack_from("HH", program, 58)
    sections = [struct.unpack_from("IIQQQQ", program, table + number * size) for number in range(count)]
    ((_, _, _, address, start, length),) = [each for each in sections if each[2] & 4]
    assert address == 1 << 44 and length <= 8192, f"{length} bytes at {address} would reach its stack"
    return program[start : start + length]


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "layout.ld").write_text(LAYOUT)
    command = [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        *FLAGS.split(),
        "-Wl,-T,layout.ld",
        "-Wl,-e,save",
        SOURCE,
        "-o",
        "image",
    ]
    subprocess.run(command, cwd=folder, check=True, env={"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder})
    lines = textwrap.wrap(text_of(Path(folder, "image").read_bytes()).hex(), 112)
print('"""Made from image.c by `make machine-code`, so that installing needs no compiler. Do not edit."""\n')
print("CODE = bytes.fromhex(", *(f'    "{line}"' for line in lines), ")", sep="\n")
