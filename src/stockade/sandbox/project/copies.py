"""A running sandbox's copy-on-write folders: it readies them, holds them to `disk`, and keeps or discards them."""

import asyncio
import contextlib
import dataclasses
import errno
import glob
import logging
import os
import posixpath
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from stockade import home, runtime
from stockade.backends.base import Copy, Spec
from stockade.errors import BackendUnavailable, CloseReason, FileError, InvalidArgument, StockadeError
from stockade.gate.actions import Action
from stockade.gate.gate import Gate
from stockade.policy import Mount, Policy
from stockade.policy.values import format_size
from stockade.protocol import messages, wire
from stockade.protocol.channel import printable
from stockade.results import ChangedFile, Denial, Execution
from stockade.sandbox.pool import Guest
from stockade.sandbox.project import layers, mirror
from stockade.sandbox.project.baseline import inside, survey, survey_git_dir
from stockade.sandbox.project.changes import COMMITS, Changes
from stockade.sandbox.project.programs import Programs
from stockade.sandbox.project.relocation import relocating
from stockade.sandbox.project.store import Origin, Store, remove_folders
from stockade.sandbox.record import Record
from stockade.sandbox.remote_files import RemoteFiles
from stockade.sandbox.run import Run
from stockade.sandbox.transfers import Item, host_errors

_DISK_INTERVAL = 0.05
_SECONDS_BETWEEN_LOOKS = 5
_LEAST_OVERSHOOT = 256 << 20
_LONGEST_CLOCK_TICK = 0.01
_MOST_REPORTED = 1000
_NO_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)

_logger = logging.getLogger("stockade")

_Look = dict[str, tuple[int, int, int] | None]  # what each changed path is like; None for one that was deleted


class _Folder:
    """One mount, with its repository if that lies elsewhere."""

    def __init__(self, store: Store, is_writable: bool = True) -> None:
        self.store = store
        self.guest = store.origin.copies[0].guest
        self.is_writable = is_writable
        self.mirror: mirror.Mirror | None = None
        self.sent: dict[str, list[str]] = {}  # what was copied in, by the guest's path
        self.turn = asyncio.Lock()  # held by whoever reviews, measures or removes the layers
        # A command's look has its own, so that it never waits while a large node_modules is measured.
        self.looking = asyncio.Lock()


class Copies:
    def __init__(self, policy: Policy, folders: list[_Folder], programs: Programs) -> None:
        self._policy = policy
        self._plain_mounts = [each for each in policy.mounts if not each.is_layered]
        self._folders = folders
        self._programs = programs
        self._runs: set[Run] = set()
        self._task: asyncio.Task[None] | None = None
        self._is_borrowed = False  # the stores stay as they are, whatever becomes of the sandbox

    @classmethod
    def open(cls, record: Record, trail_id: str, since: Mapping[str, int]) -> "Copies":
        """It blocks. `since` has the time from which a folder's changes count, where a snapshot brings some."""
        self = cls(record.policy, [], Programs([each.host for each in record.policy.layered_mounts]))
        try:
            with host_errors():
                for mount in record.policy.layered_mounts:
                    self._add(mount, record, trail_id, since.get(mount.host))
                for name in record.policy.programs:
                    self._programs.add_command(name)
        except BaseException:
            self.discard()
            raise
        return self

    @classmethod
    def reopened(cls, policy: Policy, store: Store) -> "Copies":
        self = cls(policy, [_Folder(store)], Programs())
        self._is_borrowed = True
        return self

    def _add(self, mount: Mount, record: Record, trail_id: str, since: int | None) -> None:
        policy = self._policy
        start = survey(mount.host, (*policy.hide, *mount.hide))
        start.time = min(start.time, since or start.time)
        parts = [(start, mount.guest)]
        if start.repository and not inside(start.root, start.repository.common_dir):
            parts.append((survey_git_dir(start.repository), start.repository.common_dir))
            Mount(parts[1][1], parts[1][1])  # refuses a place among the system's folders
        store = Store.create(record.sandbox_id)
        try:
            copies = []
            for number, (each, guest) in enumerate(parts):
                os.mkdir(folder := f"{store.folder}/{number}")
                hidden, replaced = (*each.hidden, *each.absent), tuple(each.replaced.items())
                copies.append(Copy(each.root, guest, folder, hidden, replaced, mount.copy_on_write))
            now = datetime.now(UTC).isoformat(timespec="seconds")
            store.begin(Origin(store.id, mount.host, record.sandbox_id, trail_id, now, policy.disk, copies), start)
        except BaseException:
            store.remove()
            raise
        self._folders.append(_Folder(store, mount.copy_on_write))
        if mount.host == policy.project:
            if start.environment:
                self._programs.add_environment(start.root, start.environment)
                if start.has("uv.lock"):
                    self._programs.add_command("uv", is_required=False)
            if start.has("package.json"):
                self._programs.add_node()

    def added_to(self, spec: Spec) -> Spec:
        copies = {each.guest: each for folder in self._folders for each in folder.store.origin.copies}
        shown, unshown = tuple(self._programs.shown), tuple(self._programs.unshown)
        return dataclasses.replace(
            spec, copies=tuple(copies[each] for each in sorted(copies)), shown=shown, unshown=unshown
        )

    def settings(self, guest: Guest) -> dict[str, Any]:
        """Further fields of the instance's Configure."""
        watched = [each.guest for each in self._folders if each.guest not in guest.instance.overlaid]
        if not guest.instance.shows_host:
            return {"watched": watched}
        return {"watched": watched, "first_on_path": self._programs.on_path, "default_env": self._programs.env}

    async def prepare(self, gate: Gate, guest: Guest) -> None:
        """Before any other action on an instance."""
        self._gate, self._guest, instance = gate, guest, guest.instance
        if self._policy.programs and not instance.shows_host:
            raise BackendUnavailable(f"The {instance.backend} backend cannot give `programs`. Put them in its image.")
        for folder in self._folders:
            for copy in (each for each in folder.store.origin.copies if each.guest not in instance.overlaid):
                await self._copy_in(folder, copy)
            if folder.guest not in instance.overlaid:
                mounted = self._mounted_in(folder.guest)
                folder.mirror = await runtime.in_thread(lambda: mirror.Mirror(folder.store, folder.guest, mounted))  # noqa: B023
                await folder.mirror.begin(self._reader(folder))
            # File times move in ticks, and an edit that the caller makes next must count as later than the start.
            while time.time_ns() - folder.store.start.time < _LONGEST_CLOCK_TICK * 1e9:
                await asyncio.sleep(0.001)
        if self._folders and not self._task:
            self._task = runtime.current().spawn(self._look_after())

    async def _copy_in(self, folder: _Folder, copy: Copy) -> None:
        instance = self._guest.instance
        if not copy.writable:
            raise BackendUnavailable(f"With no overlay here, `hide` for {copy.host} needs copy_on_write=True.")
        if not _is_empty(f"{copy.folder}/upper"):
            raise BackendUnavailable(f"The changes to {copy.host} cannot be carried into a sandbox with no overlay.")
        if outer := next((each.guest for each in self._plain_mounts if inside(each.guest, copy.guest)), None):
            raise BackendUnavailable(f"With no overlay here, {copy.guest} cannot lie in the mount at {outer}. Move it.")
        # A virtual environment needs the host's interpreter.
        venv = None if instance.shows_host or copy.guest != folder.guest else folder.store.start.environment
        left_out, relocated = [venv, *self._mounted_in(copy.guest)], self._relocating(folder, copy)
        upload = await runtime.in_thread(lambda: mirror.plan_upload(copy, left_out, relocated))
        folder.sent[copy.guest] = upload.names()
        action = Action(code=f"copy {copy.host} in", requests=upload.requests, is_own=True)
        try:
            async with await self._gate.admit(action) as permit:
                permit.result = {"size": (await upload.carry_out(RemoteFiles(permit, self._policy))).size}
        except FileError as error:
            if error.errno in _NO_PLACE:
                raise BackendUnavailable(
                    f"The {instance.backend} backend cannot give a writable folder at {copy.guest}: {error.strerror}. "
                    f"Use Mount({copy.host!r}, '/workspace', copy_on_write=True) instead."
                ) from error
            why = instance.no_overlay or f"the {instance.backend} backend has no overlay"
            raise BackendUnavailable(
                f"{copy.host} has to be copied in, since {why}, and that failed: {error.strerror}. "
                "Raise `disk` and `memory`, or leave large folders out with `hide`."
            ) from error

    def _relocating(self, folder: _Folder, copy: Copy) -> Callable[[Item], Item] | None:
        instance, start = self._guest.instance, folder.store.start
        places = [guest for guest, (host, _) in self.places().items() if guest == host]
        if not (instance.root and places):
            return None

        def is_generated(name: str) -> bool:
            return copy.guest == folder.guest and start.is_ignored(name, False) and not start.is_tracked(name)

        return relocating(copy.host, {each: instance.placed(each) for each in places}, is_generated)

    def _mounted_in(self, guest: str) -> list[str]:
        """What is copied in there would land in another host folder, and what is found there is no change."""
        return [place for each in self._plain_mounts if (place := inside(guest, each.guest))]

    async def changes(self, wanted: str | None) -> Changes:
        folder = self._find(wanted)
        async with folder.turn, folder.looking:
            if not self._guest.channel.closed:
                async with await self._gate.admit(Action(code=f"take the changes to {folder.store.origin.project}")):
                    await self._catch_up(folder)
            elif not folder.store.has("record.json"):
                raise self._guest.channel.closed.again()
            changes = await runtime.in_thread(lambda: Changes(folder.store))
        if self._guest.channel.closed and may_lack_commits(folder.store):
            changes.left_out[COMMITS] = f"the sandbox ended unasked; `stockade changes show {changes.id}` fetches them"
        return changes

    def _find(self, wanted: str | None) -> _Folder:
        folders = [each for each in self._folders if each.is_writable]
        if wanted := wanted or self._policy.project:
            places = (
                os.path.realpath(os.path.expanduser(wanted)),
                posixpath.normpath(posixpath.join("/workspace", wanted)),
            )
            folders = [each for each in folders if places[0] == each.store.origin.project or places[1] == each.guest]
        if len(folders) != 1:
            raise InvalidArgument("changes() needs a `project`, or else `folder` must name one copy-on-write mount.")
        return folders[0]

    def places(self) -> dict[str, tuple[str, int]]:
        """By the guest's path: the host's, and the time of its baseline."""
        return {
            each.guest: (each.host, folder.store.start.time)
            for folder in self._folders
            for each in folder.store.origin.copies
            if each.writable
        }

    async def differences(self, with_overlays: bool) -> tuple[list[str], list[str]]:
        """For a snapshot: every path that the guest has written, ignored ones too, and those that it has removed."""
        changed, removed = [], []
        for folder, copy in [(owner, each) for owner in self._folders for each in owner.store.origin.copies]:
            async with folder.turn:
                if copy.guest in folder.sent:
                    entries = await RemoteFiles(self._gate.permit_to_read(copy.guest), self._policy).entries(
                        messages.List(copy.guest, None)
                    )
                    began, names = folder.mirror.began if folder.mirror else 0, {each.name for each in entries}
                    changed += [f"{copy.guest}/{each.name}" for each in entries if each.changed > began]
                    removed += [f"{copy.guest}/{name}" for name in folder.sent[copy.guest] if name not in names]
                elif with_overlays:
                    with host_errors():
                        found = await runtime.in_thread(lambda: layers.everything(f"{copy.folder}/upper", copy.guest))  # noqa: B023
                    changed += found[0]
                    removed += found[1]
        return changed, removed

    async def rest(self) -> None:
        """While no instance runs."""
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.wait([task])

    @contextlib.asynccontextmanager
    async def replacing(self, keeps_layers: bool) -> AsyncIterator[None]:
        """Around the start of another instance, which gets empty layers unless told. A failure restores these."""
        was_running, guest = self._task is not None, getattr(self, "_guest", None)
        await self.rest()
        before = [(each, each.mirror, each.sent) for each in self._folders]
        places = [copy.folder for each in self._folders for copy in each.store.origin.copies]
        stale = [each for place in places for each in glob.glob(f"{glob.escape(place)}/mount-*")]
        for folder in self._folders:
            folder.mirror, folder.sent = None, {}
        for place in () if keeps_layers else places:
            os.rename(place, f"{place}.old")
            os.mkdir(place)
        try:
            yield
        except BaseException:
            await self.rest()
            stale = [] if keeps_layers else [f"{place}.new" for place in places]
            for place in () if keeps_layers else places:
                os.rename(place, f"{place}.new")
                os.rename(f"{place}.old", place)
            for folder, old_mirror, sent in before:
                folder.mirror, folder.sent = old_mirror, sent
                if folder.mirror:
                    folder.mirror.write_down()
            if guest:
                self._guest = guest
            self._task = runtime.current().spawn(self._look_after()) if was_running else None
            raise
        else:
            stale += [f"{place}.old" for place in places]
        finally:
            await runtime.in_thread(lambda: remove_folders(stale))

    async def follow(self) -> Callable[[Run], None]:
        """Call before an execution starts, and hand its Run to the result."""
        before = await self._look()

        def attach(run: Run) -> None:
            async def finish(execution: Execution) -> Execution:
                self._runs.discard(run)
                if execution.changed_files or execution.changed_files_truncated:
                    await self.save(only_copied=True)
                found = _differences(before, await self._look(), self._existed, self._policy.workdir)
                listed = [*execution.changed_files, *found]
                is_cut = execution.changed_files_truncated or len(listed) > _MOST_REPORTED
                return dataclasses.replace(
                    execution, changed_files=listed[:_MOST_REPORTED], changed_files_truncated=is_cut
                )

            self._runs = {run, *(each for each in self._runs if not each.stream.ended)}
            run.finish = finish

        return attach

    def _existed(self, path: str) -> bool:
        return any(each.store.start.has(path.removeprefix(f"{each.guest}/")) for each in self._folders)

    async def _look(self) -> _Look:
        """The guest's own index would have to read the whole project, where an upper layer holds only what changed."""

        def look(folder: _Folder) -> _Look:
            found = layers.scan(folder.store, layers.Selection(folder.store.start), every_file=True)
            return {
                f"{folder.guest}/{path}": info and (info.st_ino, info.st_size, info.st_ctime_ns)
                for path, _, info in found
            }

        looks: _Look = {}
        for folder in (each for each in self._folders if not each.mirror):
            async with folder.looking:
                with contextlib.suppress(OSError):  # the sandbox has closed, and the layer is gone
                    looks |= await runtime.in_thread(lambda: look(folder))  # noqa: B023
        return looks

    async def save(self, only_copied: bool = False) -> bool:
        """Fetches what only the guest has so far. False if that failed, in which case the last save stands."""
        try:
            for folder in (each for each in self._folders if each.mirror or (each.is_writable and not only_copied)):
                async with folder.turn:
                    await self._catch_up(folder)
        except (StockadeError, OSError, UnicodeError) as error:
            if not self._guest.channel.closed:
                _logger.warning("The sandbox's latest changes could not be saved: %s", error)
            return False
        return True

    async def _catch_up(self, folder: _Folder) -> None:
        if folder.mirror:
            await folder.mirror.catch_up(self._reader(folder))
        if folder.store.start.repository and (folder.mirror or _has_git_objects(folder.store)):
            problem = await self._fetch_commits(folder)
            folder.store.write("commits.json", problem)
        else:  # a rollback may have taken them back
            folder.store.flag("commits.bundle", False)

    def _reader(self, folder: _Folder) -> RemoteFiles:
        return RemoteFiles(self._gate.permit_to_read(folder.guest), self._policy)

    async def _fetch_commits(self, folder: _Folder) -> str:
        """Gives the reason if they cannot be had. Git runs in the guest, since the repository there is the guest's."""
        store, said = folder.store, b""
        request = messages.Bundle(folder.guest, store.start.tips)
        stream = self._gate.permit_to_read(folder.guest, request).open(request, may_idle=True)
        stream.listener = lambda kind, payload: None  # it is told the pid, as for any command
        stream.must_end_within(request.timeout + 10)
        try:
            with host_errors(), open(f"{store.folder}/commits.part", "wb") as file:
                while received := await stream.receive():
                    if received[0] == wire.STDERR:
                        said = (said + received[1])[-300:]
                    elif file.write(received[1]) and file.tell() > store.origin.limit:
                        return f"they come to over `disk` ({format_size(store.origin.limit)})"
                is_empty = not file.tell()
            try:
                if (await stream.reply(messages.Ending)).status:
                    return f"git failed in the sandbox: {printable(said.decode(errors='replace').strip())}"
            except FileError as error:
                return f"git could not run in the sandbox: {error.strerror}"
        finally:
            stream.cancel()
        os.replace(file.name, f"{store.folder}/commits.bundle")
        if is_empty:
            os.unlink(f"{store.folder}/commits.bundle")
        return ""

    async def _look_after(self) -> None:
        """No quota holds a folder on the host's disk. Measuring is slow, so the disk's free space says when to."""
        limit, overlaid = self._policy.disk, self._guest.instance.overlaid
        used, shrunk, free, due = 0.0, 0, _free_space(), time.monotonic() + _SECONDS_BETWEEN_LOOKS
        while True:
            await asyncio.sleep(_DISK_INTERVAL if overlaid else _SECONDS_BETWEEN_LOOKS)
            before, free = free, _free_space()
            shrunk += max(0, before - free)
            if shrunk <= max(limit - used, limit // 16) and time.monotonic() < due:
                continue
            began, earlier, used, shrunk = time.monotonic(), used, 0.0, 0
            for folder in self._folders:
                async with folder.turn:
                    for copy in (each for each in folder.store.origin.copies if each.guest in overlaid):
                        used += await runtime.in_thread(lambda: layers.room_used(f"{copy.folder}/upper"))  # noqa: B023
            if used > max(limit, earlier):
                self._stop_growth(used)
            if any(not run.stream.ended for run in self._runs):
                await self.save(only_copied=True)
            due = time.monotonic() + max(_SECONDS_BETWEEN_LOOKS, 20 * (time.monotonic() - began))

    def _stop_growth(self, used: float) -> None:
        limit = self._policy.disk
        if used > limit + max(limit, _LEAST_OVERSHOOT):
            self._guest.channel.close(CloseReason.DISK)
        message = (
            f"The changes to the project are over `disk` ({format_size(limit)}), so it was stopped. Remove some files."
        )
        for run in self._runs:
            run.permit.note(Denial("disk", self._folders[0].guest, message))
            run.stream.control(messages.Cancel())

    async def end(self, keep: bool, is_saved: bool) -> list[Store]:
        """Once no process of the guest is left. Gives what it kept. `is_saved` says that save() had the last word."""
        await self.rest()
        kept = []
        for folder in () if self._is_borrowed else self._folders:
            async with folder.turn, folder.looking:
                if await runtime.in_thread(lambda: _keep_or_remove(folder, keep, is_saved)):  # noqa: B023
                    kept.append(folder.store)
        return kept

    def discard(self) -> None:
        for folder in () if self._is_borrowed else self._folders:
            folder.store.remove()


def _has_git_objects(store: Store) -> bool:
    """Whether git has written objects through the overlay."""
    if not (repository := store.start.repository):
        return False
    place = inside(store.start.root, repository.common_dir)
    try:
        os.lstat(f"{store.folder}/0/upper/{place}/objects" if place else f"{store.folder}/1/upper/objects")
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def may_lack_commits(store: Store) -> bool:
    return not store.has("sealed") and _has_git_objects(store)


def holds_nothing(store: Store) -> bool:
    if may_lack_commits(store):
        return False
    with contextlib.suppress(StockadeError):
        return not ((changes := Changes(store)) or changes.left_out)
    return False


def _keep_or_remove(folder: _Folder, keep: bool, is_saved: bool) -> bool:
    store = folder.store
    store.flag("sealed", is_saved or bool(folder.mirror) or not _has_git_objects(store))
    if not keep or holds_nothing(store):
        store.remove()
        return False
    store.unlock()
    return True


def _differences(before: _Look, after: _Look, existed: Callable[[str], bool], workdir: str) -> Iterator[ChangedFile]:
    for path in sorted({path for path, _ in before.items() ^ after.items()}):
        was_there = before[path] is not None if path in before else existed(path)
        name = path.removeprefix(f"{workdir}/")
        if after.get(path):
            yield ChangedFile(name, "modified" if was_there else "created")
        elif was_there:
            yield ChangedFile(name, "deleted")


def _free_space() -> int:
    """A file takes an inode even if it is empty."""
    disk = os.statvfs(home.state_folder())
    return disk.f_bfree * disk.f_frsize + disk.f_ffree * 4096


def _is_empty(folder: str) -> bool:
    return not os.path.isdir(folder) or not os.listdir(folder)
