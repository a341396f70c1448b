"""Takes a sandbox's state from one instance, and puts it into another."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import os
import platform
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader

from stockade import runtime
from stockade.backends.base import Instance
from stockade.errors import SnapshotError, StockadeError
from stockade.gate.gate import Gate
from stockade.linux import descriptors
from stockade.protocol import bundle, messages, wire
from stockade.protocol.channel import Stream, printable
from stockade.protocol.messages import Carried
from stockade.results import Restored
from stockade.sandbox.state.parts import PAGE, Holder, Part

_ROOM_BESIDES_PAGES = 2 << 20
_MOST_PIDS = 200
_MOST_INLINE = 16 << 20  # more takes long enough to keep from the thread that all sandboxes share


@dataclass
class KernelState:
    layers: list[Part] = field(default_factory=list)  # of an exact one; the last is the image itself
    pids: list[int] = field(default_factory=list)  # that the process has had
    variables: Part | None = None  # of a portable one


@dataclass
class Captured:
    files: Part
    kernels: dict[int, KernelState]
    exact: bool
    lost: list[str]
    build: str  # of the host that made its images
    lost_if_portable: list[str] = field(default_factory=list)  # besides, for an exact one
    projects: dict[str, tuple[str, int]] = field(
        default_factory=dict
    )  # by guest path: the host's, and its baseline's time
    aliases: dict[int, dict[str, str]] = field(default_factory=dict)
    boot_id: str = ""  # none where only the files were taken
    add_variables: Callable[[], Coroutine[None, None, None]] | None = None  # gives an exact one its portable form

    def parts(self) -> list[Part]:
        of_kernels = (part for each in self.kernels.values() for part in (*each.layers, each.variables) if part)
        return list({part.name: part for part in (self.files, *of_kernels)}.values())

    def with_parts(self, moved: Mapping[str, Part]) -> "Captured":
        def new(part: Part) -> Part:
            return moved.get(part.name, part)

        kernels = {
            number: KernelState(list(map(new, each.layers)), each.pids, each.variables and new(each.variables))
            for number, each in self.kernels.items()
        }
        return dataclasses.replace(self, files=new(self.files), kernels=kernels)


class NotExact(SnapshotError):
    """A kernel could not be saved or restored as an image, though its variables may be."""


@functools.cache
def build() -> str:
    """An image runs only with this very code and Python, on this Linux and this kind of processor."""
    processor: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        processor = [
            line for line in file.read(16384).partition("\n\n")[0].split("\n") if line.startswith(("flags", "model"))
        ]
    described = (
        bundle.sources(bundle.JAIL),
        sys.version,
        platform.release(),
        platform.version(),
        platform.libc_ver(),
        processor,
    )
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


@functools.cache
def _cloudpickle() -> str:
    found = importlib.util.find_spec("cloudpickle")
    assert found and found.origin
    return SourceFileLoader("it", os.path.join(os.path.dirname(found.origin), "cloudpickle.py")).get_source("it") or ""


class Carrier:
    """For one instance, whose kernels may be mapped onto the layers of earlier images."""

    def __init__(self, gate: Gate, instance: Instance, timeout: float) -> None:
        self._gate = gate
        self._instance = instance
        self._timeout = timeout
        self._images: dict[int, KernelState] = {}  # by kernel

    async def survey(self) -> messages.Surveyed:
        return await self._gate.carry(messages.Survey()).reply(messages.Surveyed)

    async def freeze(self, is_frozen: bool) -> None:
        await self._gate.carry(messages.Freeze(is_frozen)).reply(messages.Done)

    async def take(self, survey: messages.Surveyed, files: messages.PackFiles, exact: bool) -> Captured:
        kernels, lost = {}, list(survey.others)
        self._images = {number: self._images[number] for number, _ in survey.kernels if number in self._images}
        for number, size in survey.kernels:
            kernels[number], lines = await (self._save_image(number, size) if exact else self.save_variables(number))
            lost += _of_kernel(number, lines)
        packed, reply = await self._fetch(files, "Its files could not be saved")
        lost = list(map(printable, [*lost, *reply.lost]))
        return Captured(packed, kernels, exact, lost, build() if exact else "", boot_id=survey.boot_id)

    async def save_variables(self, number: int) -> tuple[KernelState, list[str]]:
        request = messages.SaveKernel(number, library=_cloudpickle())
        variables, reply = await self._fetch(request, "Its variables could not be saved")
        return KernelState(variables=variables), reply.lost

    async def _save_image(self, number: int, size: int) -> tuple[KernelState, list[str]]:
        before = self._images.get(number, KernelState())
        known, size = {part.name: part for part in before.layers}, size + _ROOM_BESIDES_PAGES
        for _ in range(4):  # it says how much it needs, which may grow meanwhile
            part = Part(Holder.new(), 0, size := size + -size % PAGE)
            part.holder.claim(size)
            reserve = functools.partial(part.holder.reserve, size)
            await runtime.in_thread(reserve) if size > _MOST_INLINE else reserve()
            self._hand_over(part.name, [part.holder.descriptor])
            async with self._asking(
                messages.SaveKernel(number, part.name, list(known)), "Its memory could not be saved", NotExact
            ) as stream:
                reply = await stream.reply(Carried)
            if not (size := reply.needs):
                break
        else:
            raise NotExact("Its memory kept growing as it was saved.")
        if not 0 < reply.size <= part.size or not known.keys() | {part.name} >= set(reply.layers):
            raise stream.violation("it described an image that it was not given")
        try:
            part.holder.seal(reply.size)
        except OSError as error:
            raise NotExact(f"Its image could not be sealed: {error.strerror}.") from error
        layers = [
            *(each for name, each in known.items() if name in reply.layers),
            dataclasses.replace(part, size=reply.size),
        ]
        self._images[number] = KernelState(layers, list(dict.fromkeys([reply.pid, *before.pids]))[:_MOST_PIDS])
        return dataclasses.replace(self._images[number]), reply.lost

    async def put(self, state: Captured, skipped: Sequence[str], reseeds: bool) -> Restored:
        """Into an instance that has run nothing."""
        unpack = messages.UnpackFiles(skipped, state.boot_id)
        lost = (await self._feed(unpack, state.files, "Its files could not be restored")).lost
        why = None if state.exact else ""
        if state.exact and state.kernels and not (self._instance.handover and state.build == build()):
            why = (
                "it was made by another Stockade, Python, Linux or processor"
                if self._instance.handover
                else f"the {self._instance.backend} backend takes no image"
            )
        for number, kernel in state.kernels.items():
            if why is None:
                try:
                    lost += _of_kernel(number, await self._load_image(number, kernel, reseeds))
                    continue
                except NotExact as error:
                    why = str(error).rstrip(".")
            if not kernel.variables and state.add_variables:
                await state.add_variables()
            if not kernel.variables:
                raise NotExact(f"Its variables could not be restored: {why}.")
            request = messages.LoadKernel(number, library=_cloudpickle())
            lost += _of_kernel(
                number, (await self._feed(request, kernel.variables, "Its variables could not be restored")).lost
            )
        lost = [f"it is no longer exact: {why}", *state.lost_if_portable, *lost] if why else lost
        return Restored(why is None, list(dict.fromkeys(map(printable, [*state.lost, *lost]))))

    async def _load_image(self, number: int, kernel: KernelState, reseeds: bool) -> list[str]:
        layers = [await self._as_guests_get(part) for part in kernel.layers]
        self._hand_over(token := os.urandom(8).hex(), [part.holder.descriptor for part in layers])
        places = [(part.name, part.start, part.size) for part in layers]
        async with self._asking(
            messages.LoadKernel(number, places, token, kernel.pids, reseeds), "", NotExact
        ) as stream:
            reply = await stream.reply(Carried)
        # It keeps what it maps within the quota, and lets its next image refer to these.
        self._images[number] = KernelState(
            [
                old if old.holder.for_guests is new.holder else new
                for old, new in zip(kernel.layers, layers, strict=True)
            ],
            kernel.pids,
        )
        return reply.lost

    async def _as_guests_get(self, part: Part) -> Part:
        if part.holder.is_sealed or await self.open_for_guests(part.holder):
            return dataclasses.replace(part, holder=part.holder.for_guests or part.holder)

        def copy_to_memory() -> Holder:
            holder = Holder.new()
            for chunk in part.chunks():
                holder.append(chunk)
            holder.seal(part.size)
            return holder

        return dataclasses.replace(part, holder=await runtime.in_thread(copy_to_memory), start=0)

    async def open_for_guests(self, holder: Holder) -> bool:
        """With a plain descriptor, a guest of the file's own user could change its mode, and then its content."""
        if not holder.for_guests and holder.path:
            with contextlib.suppress(OSError, StockadeError):
                opened = Holder(await self._instance.open_read_only(holder.path))
                if os.path.sameopenfile(opened.descriptor, holder.descriptor):
                    holder.for_guests = holder.for_guests or opened
        return holder.for_guests is not None

    def _hand_over(self, token: str, files: list[int]) -> None:
        assert self._instance.handover
        try:
            descriptors.send(self._instance.handover, token.encode(), files)
        except OSError as error:
            raise NotExact(f"The sandbox did not take an image's file: {error.strerror}.") from error

    async def _fetch(self, request: messages.SnapshotRequest, failure: str) -> tuple[Part, Carried]:
        holder, size = Holder.new(), 0
        async with self._asking(request, failure) as stream:
            while received := await stream.receive():
                holder.append(received[1])
                size += len(received[1])
            return Part(holder, 0, size), await stream.reply(Carried)

    async def _feed(self, request: messages.SnapshotRequest, part: Part, failure: str) -> Carried:
        async with self._asking(request, failure) as stream:
            for chunk in part.chunks():
                await stream.write(chunk)
            stream.send(wire.EOF)
            return await stream.reply(Carried)

    @contextlib.asynccontextmanager
    async def _asking(
        self, request: messages.SnapshotRequest, failure: str, kind: type[SnapshotError] = SnapshotError
    ) -> AsyncIterator[Stream]:
        stream = self._gate.carry(request, may_idle=True)
        try:
            async with asyncio.timeout(self._timeout):
                yield stream
        except TimeoutError:
            raise SnapshotError(
                f"{failure or 'It could not be restored'} in {self._timeout:g} s. Raise `timeout`."
            ) from None
        except OSError as error:
            raise kind(f"{failure}: {error.strerror}." if failure else str(error.strerror)) from None
        finally:
            stream.cancel()


def _of_kernel(number: int, lines: Sequence[str]) -> list[str]:
    return [f"{line}, in kernel {number}" if number else line for line in lines]
