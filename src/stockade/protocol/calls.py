"""How a call of a host function and its answer are written, for both sides.

Each is a length (4 bytes) and JSON. Bytes are {"$": base64}, and any key that starts with "$" gets another.
A call is [name, args, kwargs]. An answer is [value], or else an exception's [name, built-in base, message].
"""

import binascii
import json
import math
import numbers
from typing import Any

from stockade.protocol import wire

LONGEST_CALL = 4 << 20
LONGEST_ANSWER = 16 << 20
MOST_AT_ONCE = 16
# No function has these names. The first takes a server, and the second a server, a tool and its parameters.
LIST_TOOLS, CALL_TOOL = "tools.list", "tools.call"

_DEEPEST = 100
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, ensure_ascii=False).encode
_decode_json = json.JSONDecoder().decode


def pack(value: object, longest: int) -> bytes:
    """Raises TypeError or ValueError for what cannot cross."""
    data = _encode_json(_packed(value, _DEEPEST)).encode()
    if len(data) > longest:
        raise ValueError(too_long(longest))
    return wire.COUNT.pack(len(data)) + data


def unpack(data: bytes | bytearray) -> Any:
    """What follows the length. Raises ValueError for whatever pack() would not have written."""
    try:
        return _unpacked(_decode_json(data.decode()), _DEEPEST)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def too_long(longest: int) -> str:
    return f"it is over the limit of {longest >> 20} MiB as JSON, so send it in parts"


def _packed(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return _finite(value)
    if not depth:
        raise ValueError("it is nested too deeply")
    if isinstance(value, (list, tuple)):
        return [_packed(each, depth - 1) for each in value]
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("a dict's keys must be strings")
        return {f"${key}" if key[:1] == "$" else key: _packed(each, depth - 1) for key, each in value.items()}
    if isinstance(value, (bytes, bytearray, memoryview)):
        return {"$": binascii.b2a_base64(value, newline=False).decode()}
    if isinstance(value, numbers.Integral):  # numpy's
        return int(value)
    raise TypeError(f"only JSON values and bytes can cross, not {type(value).__name__}")


def _unpacked(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is str:
        return value if value.isascii() else value.encode().decode()  # JSON can spell a lone surrogate
    if kind is float:
        return _finite(value)
    if kind is not list and kind is not dict:
        return value
    if not depth:
        raise ValueError("it is nested too deeply")
    if kind is list:
        return [_unpacked(each, depth - 1) for each in value]
    if "$" not in value:
        return {_unpacked(key, depth).removeprefix("$"): _unpacked(each, depth - 1) for key, each in value.items()}
    if len(value) > 1 or type(value["$"]) is not str:
        raise ValueError("its bytes are not written as base64")
    return binascii.a2b_base64(value["$"], strict_mode=True)


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError(f"JSON has no {number}, so use None")
    return number
