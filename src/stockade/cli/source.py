"""Reads the program that a command was given."""

from stockade.cli.exits import UsageError
from stockade.sandbox.arguments import MAX_CODE


def read_source(name: str) -> bytes:
    """The name - means stdin."""
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            source = file.read(MAX_CODE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the script {name}: {error.strerror}.") from error
    if len(source) > MAX_CODE:
        raise UsageError(f"The script {name} is over {MAX_CODE >> 20} MiB. Keep its data in a file of its own.")
    return source
