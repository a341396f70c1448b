"""Gives a range of a file's lines, in little memory whatever its size."""

from typing import IO, Any

_CHUNK = 1 << 20
_LONGEST = 2000  # bytes of one line


def numbered(file: IO[bytes], first: int, last: int | None, room: int) -> str:
    if b"\0" in file.read(_CHUNK):
        raise ValueError("It is binary. Use code to look into it.")
    file.seek(0)
    if file.read(3) != b"\xef\xbb\xbf":
        file.seek(0)
    passed, number, shown = _skip(file, first - 1), first, list[str]()
    while (last is None or number <= last) and (line := file.readline(_LONGEST)):
        text = line.decode(errors="replace").removesuffix("\n").removesuffix("\r")
        if not line.endswith(b"\n") and file.read(1) not in (b"", b"\n"):
            _skip(file, 1)
            text += " [the rest of this line is left out]"
        entry = f"{number}\t{text}"
        room -= len(entry) + 1
        if room < 0 and shown:
            shown.append(f"[more lines: continue with start_line={number}]")
            break
        shown.append(entry)
        number += 1
    if not shown and first > 1:
        raise ValueError(f"It ends at line {passed}.")
    return "\n".join(shown) or "[empty file]"


def _skip(file: IO[bytes], lines: int) -> int:
    """Gives how many it passed, which is fewer if the file ends first."""
    left, is_open = lines, False
    while left and (chunk := file.read(_CHUNK)):
        if (count := chunk.count(b"\n")) >= left:
            file.seek(-len(chunk.split(b"\n", left)[-1]), 1)
            return lines
        left, is_open = left - count, not chunk.endswith(b"\n")
    return lines - left + is_open


def main(path: str, options: Any) -> None:
    with open(path, "rb") as file:
        print(numbered(file, *options))
