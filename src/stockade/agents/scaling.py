"""Makes an image small enough for a model. Its bytes may be hostile, so they are decoded in the sandbox alone."""

import base64
import contextlib

from stockade.errors import StockadeError
from stockade.sandbox.facades import AsyncSandbox

_SCRIPT = """# Stockade scales an image down, to show it to the model.
import base64, io, sys
{import_pillow}
image, side = PIL.Image.open(io.BytesIO(sys.stdin.buffer.read())), {side}
kind, options = "PNG" if image.format == "PNG" else "JPEG", dict(exif=image.getexif(), quality=90)
if image.mode in ("1", "P"):
    image = image.convert("RGBA")
while True:
    image.thumbnail((side, side), PIL.Image.LANCZOS)
    image.save(scaled := io.BytesIO(), kind, **options)
    if scaled.tell() <= {size}:
        break
    side = max(image.size) * 3 // 4
print(base64.b64encode(scaled.getvalue()).decode())
"""


async def scaled(box: AsyncSandbox, image: bytes, side: int, size: int) -> bytes:
    """Empty if it cannot be done. What comes back is the guest's claim, to be checked like any other image."""
    # A `modules` rule seldom names Pillow, but often matplotlib, which brings it along.
    pillow = "from matplotlib.image import PIL" if "matplotlib" in (box.policy.modules or ()) else "import PIL.Image"
    script = _SCRIPT.format(import_pillow=pillow, side=side, size=min(size, box.policy.max_output // 2))
    with contextlib.suppress(StockadeError, ValueError):
        return base64.b64decode((await box.run_script(script, stdin=image)).stdout.strip(), validate=True)
    return b""
