"""For the tests of the ways in that a model uses."""

import base64
import json
import re
import struct
import zlib

PLOT = "import matplotlib.pyplot as p; p.plot([3,1,2]); p.show()"
SUM_OF_PRIMES = "76127"  # what the examples work out
TOOL_NAMES = ["run_code", "run_command", "read_file", "write_file", "list_files", "restart"]
TOOL_NAMES += ["edit_file", "search_files", "start_job", "read_job", "stop_job", "checkpoint", "rollback"]


def png(width=1, height=1):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def showing(image, mime="image/png"):
    """A cell that displays these bytes, without the time that matplotlib takes to load."""
    encoded = base64.b64encode(image).decode()
    return f"from IPython.display import display; display({{{mime!r}: {encoded!r}, 'text/plain': 'x'}}, raw=True)"


def pngs_in(request):
    """Every whole string in it that is a PNG, in base64 or as a data URL."""
    found = re.findall(r'"(?:data:image/png;base64,)?(iVBORw0KGgo[A-Za-z0-9+/=]+)"', json.dumps(request))
    return [base64.b64decode(each, validate=True) for each in found]
