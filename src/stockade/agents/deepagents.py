"""A sandbox backend for deepagents.

deepagents' own base class does file work by sending Python with base64 arguments through the shell. A `commands`
rule refuses that, and neither an approver nor the audit log can read it, so these are the sandbox's own file calls.
"""

# ruff: noqa: E402
import asyncio
import base64
import errno
import fnmatch
import functools
import posixpath
import re
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, cast

from stockade.errors import FileError, InvalidArgument, require_extra

require_extra("deepagents", "deepagents")

from deepagents.backends import protocol
from deepagents.backends.protocol import SandboxBackendProtocol
from deepagents.backends.utils import _get_file_type

from stockade import runtime
from stockade.agents import descriptions, replies
from stockade.agents.file_tools import edit, read_whole
from stockade.agents.replies import MISTAKES, encodable
from stockade.results import FileInfo, Outcome, as_shown
from stockade.sandbox.facades import AsyncSandbox, Sandbox, as_async, placed

P = ParamSpec("P")
T = TypeVar("T")

_LARGEST_PAGE = 500 * 1024
# deepagents sets long results and old messages aside in these, and the sandbox's root is read-only.
_OWN_FOLDERS = ("/large_tool_results/", "/conversation_history/")
_OWN_HOME = "/tmp/deepagents"
_CODES = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
}
_LONGEST_PATTERN = 1000
_MOST_ALTERNATIVES = 32
_BRACES = re.compile(r"\{([^{}]*)\}")
_MAGIC = re.compile(r"[*?\[{]")


def _blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return runtime.run_blocking(method(*args, **kwargs))

    return call


def _in_turn(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """For methods that read before they write. A turn's calls run side by side, so one could undo another."""

    async def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        async with cast(SandboxBackend, args[0])._changing:  # on the runtime's thread, whatever the caller's
            return await method(*args, **kwargs)

    @functools.wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await runtime.run_awaiting(locked(*args, **kwargs))

    return call


class SandboxBackend(SandboxBackendProtocol):
    """Gives a deep agent's `execute` and file tools a sandbox, which stays yours to close."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox) -> None:
        self._box = as_async(sandbox)
        self.sandbox = sandbox
        self._changing = asyncio.Lock()

    @property
    def id(self) -> str:
        return self.sandbox.sandbox_id

    @property
    def description(self) -> str:
        """The policy, for a system prompt: deepagents writes its tools' descriptions itself."""
        policy, say = self.sandbox.policy, descriptions
        rules = (say.say_folders, say.say_places, say.say_commands, say.say_limits, say.say_network, say.say_review)
        return " ".join(filter(None, [f"Work in {policy.workdir}.", *(rule(policy) for rule in rules)]))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        # The model chooses this, so it may only shorten the policy's. To deepagents, 0 means no limit.
        seconds = min(timeout or self._box.policy.timeout, self._box.policy.timeout)
        try:
            run = await self._box.commands.run(command, timeout=seconds)
        except MISTAKES as error:
            return protocol.ExecuteResponse(replies.of_error(error).text, replies.REFUSED)
        notes = [f"[refused] {denial}" for denial in run.denials]
        if run.outcome not in (Outcome.OK, Outcome.ERROR):
            notes.append(f"[{run.outcome}] {run.error}")
        output = ""
        for part in filter(None, await runtime.in_thread(lambda: (as_shown(run.stdout), as_shown(run.stderr), *notes))):
            output += part if not output or output.endswith("\n") else f"\n{part}"
        return protocol.ExecuteResponse(encodable(output), replies.exit_code(run), run.truncated)

    async def als(self, path: str) -> protocol.LsResult:
        try:
            return protocol.LsResult(
                entries=[_info(each, each.path) for each in await self._box.files.list(self._place(path))]
            )
        except MISTAKES as error:
            return protocol.LsResult(error=_failure(path, error))

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        try:
            data = await read_whole(self._box, self._place(file_path))
            text = _as_text(data) if _get_file_type(file_path) == "text" else None
            if text is not None:
                return protocol.ReadResult(file_data={"content": _page(text, offset, limit), "encoding": "utf-8"})
            if replies.looks_like_image(data):
                if not (figure := await replies.fitted(self._box, data, _LARGEST_PAGE)):
                    raise InvalidArgument(f"it has to be {replies.LIMITS}, and at most {_LARGEST_PAGE} bytes")
                data = figure.data
            if len(data) > _LARGEST_PAGE:
                raise InvalidArgument(f"Binary file exceeds maximum preview size of {_LARGEST_PAGE} bytes")
            return protocol.ReadResult(file_data={"content": base64.b64encode(data).decode(), "encoding": "base64"})
        except MISTAKES as error:
            return protocol.ReadResult(error=_failure(file_path, error))

    @_in_turn
    async def awrite(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            if await self._box.files.exists(self._place(file_path)):
                raise InvalidArgument("it already exists; edit it, or choose another name")
            await self._box.files.write(self._place(file_path), content)
        except MISTAKES as error:
            return protocol.WriteResult(error=_failure(file_path, error))
        return protocol.WriteResult(path=file_path)

    @_in_turn
    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        try:
            edited = await edit(self._box, self._place(file_path), old_string, new_string, replace_all)
        except MISTAKES as error:
            return protocol.EditResult(error=_failure(file_path, error))
        return protocol.EditResult(path=file_path, occurrences=edited.count)

    async def aglob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        start, rest = _split_glob(pattern)  # only what lies beneath `start` need be listed
        folder = posixpath.normpath(posixpath.join(self._place(path or self._box.policy.workdir), start))
        try:
            entries = await self._box.files.list(folder, recursive="/" in rest or "**" in rest)
            named = {each.path[len(folder) :].lstrip("/"): each for each in entries}
            names = await runtime.in_thread(lambda: _matching(rest, list(named)))
        except MISTAKES as error:
            if start and isinstance(error, FileNotFoundError):
                return protocol.GlobResult(matches=[])
            return protocol.GlobResult(error=_failure(folder, error))
        return protocol.GlobResult(matches=[_info(named[name], start + name) for name in names])

    async def agrep(self, pattern: str, path: str | None = None, glob: str | None = None) -> protocol.GrepResult:
        """In the sandbox, so that the files need not all be fetched. A `commands` rule has to allow grep."""
        included = [f"--include={glob.removeprefix('**/')}"] if glob else []
        options = ["--recursive", "--with-filename", "--line-number", "--null", "-I", "--fixed-strings", *included]
        try:
            real = await placed(self._box, top := self._place(path or self._box.policy.workdir))
            run = await self._box.commands.run(["grep", *options, "-e", pattern, "--", real])
        except MISTAKES as error:
            return protocol.GrepResult(error=replies.of_error(error).text)
        if run.truncated or run.outcome not in (Outcome.OK, Outcome.ERROR):
            return protocol.GrepResult(error="The search was cut short by the sandbox's limits. Narrow it.")
        matches: list[protocol.GrepMatch] = []
        for line in run.stdout.split("\n"):
            name, _, rest = line.partition("\0")
            number, _, text = rest.partition(":")
            if number.isdecimal() and len(number) < 20:
                matches.append({"path": name.replace(real, top, 1), "line": int(number), "text": text})
        if not matches and run.exit_code != 1:  # grep exits with 1 when nothing matches
            return protocol.GrepResult(error=str(run))
        return protocol.GrepResult(matches=matches)

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        responses = [protocol.FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                await self._box.files.write(self._absolute(path), content)
            except MISTAKES as error:
                response.error = _code(error)
        return responses

    async def adownload_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        responses = [protocol.FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = await self._box.files.read(self._absolute(response.path))
            except MISTAKES as error:
                response.error = _code(error)
        return responses

    def _place(self, path: str) -> str:
        is_own = f"{path}/".startswith(_OWN_FOLDERS)
        return _OWN_HOME + path if is_own else posixpath.join(self._box.policy.workdir, path)

    def _absolute(self, path: str) -> str:
        if not path.startswith("/"):
            raise InvalidArgument(protocol.INVALID_PATH)
        return self._place(path)

    execute = _blocking(aexecute)
    ls = _blocking(als)
    read = _blocking(aread)
    write = _blocking(awrite)
    edit = _blocking(aedit)
    glob = _blocking(aglob)
    grep = _blocking(agrep)
    upload_files = _blocking(aupload_files)
    download_files = _blocking(adownload_files)


def _code(error: Exception) -> str:
    if isinstance(error, FileError):
        return _CODES.get(error.errno or 0, str(error.strerror))
    return str(error)


def _failure(path: str, error: Exception) -> str:
    return encodable(f"File '{path}': {_code(error)}")


def _info(entry: FileInfo, path: str) -> protocol.FileInfo:
    modified = entry.modified.isoformat()
    return {"path": encodable(path), "is_dir": entry.is_dir, "size": entry.size, "modified_at": modified}


def _as_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _page(text: str, offset: int, limit: int) -> str:
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    offset = max(offset, 0)
    if offset >= len(lines):
        raise InvalidArgument(f"the offset {offset} is past its end, at {len(lines)} lines")
    page = "\n".join(lines[offset : offset + max(limit, 0)])
    return page if len(page) <= _LARGEST_PAGE else f"{page[:_LARGEST_PAGE]}\n[Cut here. Read fewer lines at a time.]"


def _split_glob(pattern: str) -> tuple[str, str]:
    """The folders at its start that are spelled out, with their last slash, and the rest."""
    magic = _MAGIC.search(pattern)
    end = pattern.rfind("/", 0, magic.start() if magic else None) + 1
    return pattern[:end], pattern[end:]


def _matching(pattern: str, paths: list[str]) -> list[str]:
    """Goes a name at a time. As one regular expression, a model's pattern could stall the host for hours."""
    alternatives = [each.split("/") for each in _expanded(pattern)]
    return [path for path in paths if any(_matches(parts, path.split("/")) for parts in alternatives)]


def _expanded(pattern: str) -> list[str]:
    if len(pattern) > _LONGEST_PATTERN:
        raise InvalidArgument(f"the pattern is over {_LONGEST_PATTERN} characters")
    waiting, done = [pattern], []
    while waiting:
        text = waiting.pop()
        if braces := _BRACES.search(text):
            waiting += [text[: braces.start()] + each + text[braces.end() :] for each in braces[1].split(",")]
        else:
            done.append(text)
        if len(waiting) + len(done) > _MOST_ALTERNATIVES:
            raise InvalidArgument(f"the pattern has over {_MOST_ALTERNATIVES} alternatives")
    return done


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # how many names the parts so far can have used
    for part in parts:
        if part == "**":
            for index, name in enumerate(names):
                if index in reached and not name.startswith("."):
                    reached.add(index + 1)
        else:
            reached = {index + 1 for index in reached if index < len(names) and _fits(names[index], part)}
        if not reached:
            return False
    return len(names) in reached


def _fits(name: str, part: str) -> bool:
    return (part.startswith(".") or not name.startswith(".")) and fnmatch.fnmatchcase(name, part)
