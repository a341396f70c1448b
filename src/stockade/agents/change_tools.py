"""Shows a model its own changes to a project. Nothing here applies them."""

import posixpath
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from stockade import runtime
from stockade.agents.replies import Reply
from stockade.agents.tool import Arguments, paged
from stockade.errors import InvalidArgument, StockadeError
from stockade.policy import Policy
from stockade.sandbox.facades import AsyncSandbox

if TYPE_CHECKING:
    from stockade.sandbox.project.changes import Change, Changes

_MOST_FILES = 100
_LARGEST_FILE = 2 << 20  # its two versions together
_LARGEST_TOTAL = 16 << 20
# No line of a file's own starts so, since each has a sign or a space before it.
_BINARY = re.compile(r"^GIT binary patch\n(?:(?!diff --git ).*\n)*+", re.MULTILINE)
_INDEX = re.compile(r"^index .*\n", re.MULTILINE)


class ShowChanges(Arguments):
    path: Annotated[str, Meta(description="Only this file or folder.")] = ""
    patch: Annotated[bool, Meta(description="False gives only the summary.")] = True
    offset: Annotated[int, Meta(ge=0, description="How many characters to skip.")] = 0


def copied_folders(policy: Policy) -> list[str]:
    return [mount.guest for mount in policy.all_mounts if mount.copy_on_write]


async def show_changes(box: AsyncSandbox, given: ShowChanges) -> Reply:
    if not (folders := copied_folders(box.policy)):
        raise InvalidArgument("This sandbox has no project, so there are no changes to show.")
    path = given.path.removeprefix(box.info().workspace.removesuffix("/workspace"))  # as a command may have printed it
    place = PurePosixPath(posixpath.normpath(posixpath.join(box.policy.workdir, path or "/")))
    parts = [
        await _in_folder(box, folder, place, given.patch)
        for folder in folders
        if place.is_relative_to(folder) or PurePosixPath(folder).is_relative_to(place)
    ]
    if not parts:
        raise InvalidArgument(f"Changes are kept only in: {', '.join(folders)}.")
    return Reply(paged("\n\n".join(parts), given.offset, "The account of the changes"))


async def _in_folder(box: AsyncSandbox, folder: str, place: PurePosixPath, with_patch: bool) -> str:
    changes = await box.changes(folder)
    lines = [f"In {folder}:"]
    if box.policy.keep_changes and changes:
        lines[0] = f"In {folder}, which the user can review with `stockade changes show {changes.id}`:"

    def describe() -> str:
        chosen = [each for each in changes if PurePosixPath(folder, each.path).is_relative_to(place)]
        if PurePosixPath(folder).is_relative_to(place):
            lines.append(str(changes))
        else:
            lines.extend(map(str, chosen[:_MOST_FILES]) if chosen else ["no changes at that path"])
            lines.extend([f"and {len(chosen) - _MOST_FILES:,} more"] if len(chosen) > _MOST_FILES else [])
        return "\n".join([*lines, "", *_patch(changes, chosen)] if with_patch and chosen else lines)

    return await runtime.in_thread(describe)


def _patch(changes: "Changes", chosen: "list[Change]") -> list[str]:
    # The other side of a conflict is what the host has now, which the sandbox was never given.
    fit = [each.path for each in chosen if not each.conflict and changes.size_of(each.path) <= _LARGEST_FILE]
    shown, room = [], _LARGEST_TOTAL
    for path in fit[:_MOST_FILES]:
        if (room := room - changes.size_of(path)) >= 0:
            shown.append(path)
    try:
        parts = [_INDEX.sub("", _BINARY.sub("[binary]\n", changes.patch_of(shown))).rstrip("\n")] if shown else []
    except StockadeError:
        return ["[There is no patch, since git on the host could not make one.]"]
    if unfit := len(chosen) - len(fit):
        parts.append(f"[no patch for {unfit:,} files that are too large or in conflict]")
    if later := len(fit) - len(shown):
        parts.append(f"[the patch leaves out {later:,} more files: name one as `path`]")
    return parts
