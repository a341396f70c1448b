"""What the backend does, on the runtime's thread.

deepagents' own base class does file work by sending Python with base64 arguments through the shell. A `commands`
rule refuses that, and neither an approver nor the audit log can read it, so these are the sandbox's own file calls.
"""

import base64
import errno
import posixpath

from deepagents.backends import protocol
from deepagents.backends.utils import _get_file_type

from stockade import runtime
from stockade.agents import replies
from stockade.agents.deepagents import patterns
from stockade.agents.replies import MISTAKES, encodable
from stockade.agents.tools import LARGEST_READ, read_whole
from stockade.errors import FileError, InvalidArgument
from stockade.results import FileInfo, Outcome
from stockade.sandbox.facades import AsyncSandbox

_WORKSPACE = "/workspace"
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


async def execute(box: AsyncSandbox, command: str, timeout: int | None) -> protocol.ExecuteResponse:
    # The model chooses this, so it may only shorten the policy's. To deepagents, 0 means no limit.
    seconds = min(timeout or box.policy.timeout, box.policy.timeout)
    try:
        run = await box.commands.run(command, timeout=seconds)
    except MISTAKES as error:
        return protocol.ExecuteResponse(replies.of_error(error).text, replies.REFUSED)
    notes = [f"[refused] {denial}" for denial in run.denials]
    if run.outcome not in (Outcome.OK, Outcome.ERROR):
        notes.append(f"[{run.outcome}] {run.error}")
    output = ""
    for part in filter(None, (run.stdout, run.stderr, *notes)):
        output += part if not output or output.endswith("\n") else f"\n{part}"
    return protocol.ExecuteResponse(encodable(output), replies.exit_code(run), run.truncated)


async def ls(box: AsyncSandbox, path: str) -> protocol.LsResult:
    try:
        return protocol.LsResult(entries=[_info(each, each.path) for each in await box.files.list(_place(path))])
    except MISTAKES as error:
        return protocol.LsResult(error=_failure(path, error))


async def read(box: AsyncSandbox, path: str, offset: int, limit: int) -> protocol.ReadResult:
    try:
        data = await read_whole(box, _place(path))
        text = _as_text(data) if _get_file_type(path) == "text" else None
        if text is not None:
            return protocol.ReadResult(file_data={"content": _page(text, offset, limit), "encoding": "utf-8"})
        if len(data) > _LARGEST_PAGE:
            raise InvalidArgument(f"Binary file exceeds maximum preview size of {_LARGEST_PAGE} bytes")
        return protocol.ReadResult(file_data={"content": base64.b64encode(data).decode(), "encoding": "base64"})
    except MISTAKES as error:
        return protocol.ReadResult(error=_failure(path, error))


async def write(box: AsyncSandbox, path: str, content: str) -> protocol.WriteResult:
    try:
        if await box.files.exists(_place(path)):
            raise InvalidArgument("it already exists; edit it, or choose another name")
        await box.files.write(_place(path), content)
    except MISTAKES as error:
        return protocol.WriteResult(error=_failure(path, error))
    return protocol.WriteResult(path=path)


async def edit(box: AsyncSandbox, path: str, old: str, new: str, replace_all: bool) -> protocol.EditResult:
    try:
        text = _as_text(await read_whole(box, _place(path)))
        if text is None:
            raise InvalidArgument("it is not UTF-8 text")
        if old not in text and "\r\n" in text:  # read() shows every line end as LF
            old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
        count = text.count(old) if old or not text else 0
        if count == 0:
            raise InvalidArgument("the text to replace was not found")
        if count > 1 and not replace_all:
            raise InvalidArgument(f"the text occurs multiple times ({count}); give more of it, or set replace_all")
        # Checked first, since the result is built in the host's memory.
        if len(text) + count * (len(new) - len(old)) > 2 * LARGEST_READ:
            raise InvalidArgument("the result would be too large to edit; use a command")
        await box.files.write(_place(path), text.replace(old, new))
    except MISTAKES as error:
        return protocol.EditResult(error=_failure(path, error))
    return protocol.EditResult(path=path, occurrences=count)


async def glob(box: AsyncSandbox, pattern: str, path: str | None) -> protocol.GlobResult:
    start, rest = patterns.split(pattern)  # only what lies beneath `start` need be listed
    folder = posixpath.normpath(posixpath.join(_place(path or _WORKSPACE), start))
    try:
        entries = await box.files.list(folder, recursive="/" in rest or "**" in rest)
        named = {each.path[len(folder) :].lstrip("/"): each for each in entries}
        names = await runtime.in_thread(lambda: patterns.matching(rest, list(named)))
    except MISTAKES as error:
        if start and isinstance(error, FileNotFoundError):
            return protocol.GlobResult(matches=[])
        return protocol.GlobResult(error=_failure(folder, error))
    return protocol.GlobResult(matches=[_info(named[name], start + name) for name in names])


async def grep(box: AsyncSandbox, pattern: str, path: str | None, only: str | None) -> protocol.GrepResult:
    """In the sandbox, so that the files need not all be fetched. A `commands` rule has to allow grep."""
    included = [f"--include={only.removeprefix('**/')}"] if only else []
    options = ["--recursive", "--with-filename", "--line-number", "--null", "-I", "--fixed-strings", *included]
    try:
        run = await box.commands.run(["grep", *options, "-e", pattern, "--", _place(path or _WORKSPACE)])
    except MISTAKES as error:
        return protocol.GrepResult(error=replies.of_error(error).text)
    if run.truncated or run.outcome not in (Outcome.OK, Outcome.ERROR):
        return protocol.GrepResult(error="The search was cut short by the sandbox's limits. Narrow it.")
    matches: list[protocol.GrepMatch] = []
    for line in run.stdout.split("\n"):
        name, _, rest = line.partition("\0")
        number, _, text = rest.partition(":")
        if number.isdecimal() and len(number) < 20:
            matches.append({"path": name, "line": int(number), "text": text})
    if not matches and run.exit_code != 1:  # 1 is grep's word for none
        return protocol.GrepResult(error=str(run))
    return protocol.GrepResult(matches=matches)


async def upload_files(box: AsyncSandbox, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
    responses = [protocol.FileUploadResponse(path) for path, _ in files]
    for response, (path, content) in zip(responses, files, strict=True):
        try:
            await box.files.write(_absolute(path), content)
        except MISTAKES as error:
            response.error = _code(error)
    return responses


async def download_files(box: AsyncSandbox, paths: list[str]) -> list[protocol.FileDownloadResponse]:
    responses = [protocol.FileDownloadResponse(path) for path in paths]
    for response in responses:
        try:
            response.content = await box.files.read(_absolute(response.path))
        except MISTAKES as error:
            response.error = _code(error)
    return responses


def _place(path: str) -> str:
    return _OWN_HOME + path if f"{path}/".startswith(_OWN_FOLDERS) else posixpath.join(_WORKSPACE, path)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidArgument(protocol.INVALID_PATH)
    return _place(path)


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
