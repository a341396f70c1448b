"""The host's client of the driver, which it starts whenever there is none. The driver's answers are hostile."""

import asyncio
import contextlib
import struct
import zlib
from typing import TypeVar

from stockade import runtime
from stockade.backends.shared import desktops, handshake
from stockade.desktop.driver.messages import Capture, Request, Settings
from stockade.desktop.geometry import Region, Size
from stockade.errors import DesktopError, FileError
from stockade.gate.gate import Permit
from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream, parse, printable

T = TypeVar("T")

START_DRIVER = messages.Helper()

_DRIVER = "stockade.desktop.driver"
_LONGEST_COMPLAINT = 1000
_LONGEST_JSON = 1 << 16  # it is parsed on the thread that every sandbox shares
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class DriverClient:
    timeout: float = 100  # seconds for an answer; it covers the start of the X server and the window manager

    def __init__(self, size: Size, has_terminal: bool) -> None:
        self._settings = Settings(size, ["chromium", *desktops.BROWSER_FLAGS], has_terminal, desktops.PROGRAMS)
        self._longest_picture = size[0] * size[1] * 4  # noise, which does not compress, takes a little over 3
        self._stream: Stream | None = None
        self._turn = asyncio.Lock()

    async def ask(self, permit: Permit, request: Request, shape: type[T]) -> T:
        try:
            return parse(await self.send(permit, request), shape)
        except wire.WireError as error:
            raise DesktopError(f"The desktop gave a wrong answer: {error}.") from None

    async def capture(self, permit: Permit, region: Region, size: Size) -> bytes:
        """A PNG whose header is ours, so that whoever opens it finds the size that was asked for and no other chunk."""
        pixels = await self.send(permit, Capture(region, size))
        header = struct.pack("!IIBBBBB", *size, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
        return b"".join([_PNG_SIGNATURE, _chunk(b"IHDR", header), _chunk(b"IDAT", pixels), _chunk(b"IEND", b"")])

    async def send(self, permit: Permit, request: Request) -> bytes:
        """Once sent, a request runs to its end even if the caller gives up, or answers would get out of step."""
        await self._turn.acquire()
        exchange = runtime.current().spawn(self._exchange(permit, request))
        exchange.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(exchange)

    async def _exchange(self, permit: Permit, request: Request) -> bytes:
        message = wire.frame(wire.DATA, 0, wire.encode(request))
        if self._stream is None or self._stream.ended:
            self._stream = permit.open(START_DRIVER, may_idle=True)
            self._stream.listener = lambda kind, payload: None  # its process id is of no use to us
            message = handshake.parcel(self._settings, _DRIVER, also=(_DRIVER,)) + message
        stream = self._stream
        longest = self._longest_picture if isinstance(request, Capture) else _LONGEST_JSON
        try:
            async with asyncio.timeout(self.timeout):
                await stream.write(message)
                kind, payload = await self._read_answer(stream, longest)
        except (TimeoutError, wire.WireError) as error:
            self._stream = None
            stream.cancel()
            problem = str(error) or "it did not answer"
            raise DesktopError(f"The desktop was shut down ({problem}). The next action starts it again.") from None
        if kind != wire.DATA:
            raise DesktopError(f"The desktop could not do that: {_as_text(payload)}.")
        return payload

    async def _read_answer(self, stream: Stream, longest: int) -> tuple[int, bytes]:
        decoder, complaint = wire.Decoder(longest), b""
        while received := await stream.receive():
            await asyncio.sleep(0)  # a full inbox never makes us wait, and other sandboxes share this thread
            if received[0] == wire.STDERR:
                complaint = (complaint + received[1])[-_LONGEST_COMPLAINT:]
                continue
            for kind, _, payload in decoder.feed(received[1]):
                return kind, payload
        with contextlib.suppress(FileError):
            await stream.reply(messages.Done)  # raises if it is the sandbox that has ended
        cause = _as_text(complaint) or "it was killed, perhaps for want of `memory`"
        raise DesktopError(f"The desktop stopped: {cause}.")


def _as_text(data: bytes) -> str:
    return printable(data[:_LONGEST_COMPLAINT].decode(errors="replace").strip().rstrip("."))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack("!I4s", len(data), kind) + data + struct.pack("!I", zlib.crc32(data, zlib.crc32(kind)))
