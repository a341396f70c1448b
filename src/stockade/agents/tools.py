"""The tools, and the policy in a model's words, so that it need not learn the rules by breaking them.

No tool takes a timeout, an environment or anything else that belongs to the policy. No description names a host path.
"""

import errno
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from stockade.agents import replies
from stockade.agents.replies import Reply
from stockade.errors import FileError, file_error
from stockade.policy import Policy
from stockade.policy.values import format_size, writable_workspace
from stockade.results import FileInfo
from stockade.sandbox.facades import AsyncSandbox

_MOST_NAMES = 30
LARGEST_READ = 16 << 20
_PAGE = 20_000  # characters


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    pass


@dataclass(frozen=True)
class Tool:
    name: str
    purpose: str
    arguments: type[Arguments]
    run: Callable[[AsyncSandbox, Any], Awaitable[Reply]]  # called on the runtime's thread
    rules: Sequence[Callable[[Policy], str]] = ()  # each adds a sentence about the policy to the description
    about_figures: str = ""  # said only where figures reach the model
    is_read_only: bool = False


def say_limits(policy: Policy) -> str:
    return (
        f"Limits: {policy.timeout:g} s a call, {format_size(policy.memory)} of memory, "
        f"{format_size(policy.disk)} of disk."
    )


def say_network(policy: Policy) -> str:
    if not policy.allowed_domains:
        return "There is no network, so nothing can be downloaded or installed."
    targets = ["any public address" if each == "*" else each for each in policy.allowed_domains]
    return f"The network reaches only: {_listed(targets)}."


def say_folders(policy: Policy) -> str:
    own = writable_workspace(policy.paths)
    text = f"Relative paths start at /workspace. Writable: {_listed([*own, '/home/user', '/tmp'])}."
    if shared := [mount.guest for mount in policy.mounts if mount.writable]:
        text += f" Also writable, and changes there reach the user's real files: {_listed(shared)}."
    if shown := [mount.guest for mount in policy.mounts if not mount.writable]:
        text += f" The user's files, read-only: {_listed(shown)}."
    return text


def say_file_size(policy: Policy) -> str:
    return f"A file holds at most {format_size(policy.max_file_size)}."


def say_modules(policy: Policy) -> str:
    text = "" if not policy.packages else f"Installed packages: {_listed(policy.packages)}. "
    if policy.modules is not None:
        others = f", and: {_listed(policy.modules)}" if policy.modules else ""
        text += f"Imports are limited to the standard library, less what starts programs or connects{others}."
    return text.strip()


def say_commands(policy: Policy) -> str:
    if policy.commands is None:
        return ""
    if not policy.commands:
        return "The policy allows no programs, so every shell command is refused."
    return f"Only these programs may be run: {_listed(policy.commands)}."


def say_review(policy: Policy) -> str:
    return {
        "log": "",
        "auto": "Risky actions may need a person's approval.",
        "ask": "Risky actions need a person's approval.",
        "block": "Risky actions are refused.",
        "always": "Every call needs a person's approval.",
    }[policy.review]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


_Path = Annotated[str, Meta(description="Absolute, or relative to /workspace.")]


class _RunCode(Arguments):
    code: Annotated[str, Meta(description="Python source.")]


class _RunCommand(Arguments):
    command: Annotated[str, Meta(description="A bash command line.")]


class _ReadFile(Arguments):
    path: _Path
    offset: Annotated[int, Meta(ge=0, description="How many characters to skip.")] = 0


class _WriteFile(Arguments):
    path: _Path
    content: Annotated[str, Meta(description="The whole text of the file.")]


class _ListFiles(Arguments):
    path: _Path = "."
    recursive: Annotated[bool, Meta(description="Whether to list the folders inside it too.")] = False


async def _run_code(box: AsyncSandbox, given: _RunCode) -> Reply:
    return await replies.of_execution(box, await box.run_code(given.code))


async def _run_command(box: AsyncSandbox, given: _RunCommand) -> Reply:
    return await replies.of_execution(box, await box.commands.run(given.command))


async def read_whole(box: AsyncSandbox, path: str) -> bytes:
    try:
        return await box.files.read(path, max_size=LARGEST_READ)
    except FileError as error:
        if error.errno != errno.EFBIG:
            raise
        raise file_error(errno.EFBIG, f"Over {format_size(LARGEST_READ)}; use code to read a part", path) from None


async def _read_file(box: AsyncSandbox, given: _ReadFile) -> Reply:
    data = await read_whole(box, given.path)
    size = format_size(len(data))
    if figure := await replies.fitted(box, data):
        note = "" if figure.data is data else ", shown smaller than it is"
        return Reply(f"[image: {figure.mime_type}, {size}{note}]", (figure,))
    if replies.looks_like_image(data):
        return Reply(f"[error] {given.path} cannot be shown: it has to be {replies.LIMITS}.", is_error=True)
    if b"\0" in data:
        return Reply(f"[error] {given.path} is binary ({size}). Use code to look into it.", is_error=True)
    text, end = data.decode(errors="replace"), given.offset + _PAGE
    if given.offset and given.offset >= len(text):
        return Reply(f"[error] {given.path} has only {len(text)} characters.", is_error=True)
    more = f"\n[{len(text) - end:,} more characters: continue with offset={end}]" if end < len(text) else ""
    return Reply(text[given.offset : end] + more or "[empty file]")


async def _write_file(box: AsyncSandbox, given: _WriteFile) -> Reply:
    await box.files.write(given.path, given.content)
    return Reply(f"Wrote {format_size(len(given.content.encode(errors='surrogateescape')))} to {given.path}.")


async def _list_files(box: AsyncSandbox, given: _ListFiles) -> Reply:
    entries = await box.files.list(given.path, recursive=given.recursive)
    lines, room = [], _PAGE
    for index, entry in enumerate(entries):
        lines.append(_line_for(entry))
        room -= len(lines[-1]) + 1
        if room < 0:
            lines[-1] = f"[{len(entries) - index:,} more entries: list a smaller folder]"
            break
    return Reply("\n".join(lines) or "[empty folder]")


def _line_for(entry: FileInfo) -> str:
    def quoted(name: str) -> str:  # a line break in a name must not pass for another entry
        return name if name.isprintable() else repr(name)

    if entry.kind == "link":
        return f"{quoted(entry.path)} -> {quoted(entry.target or '')}"
    return f"{quoted(entry.path)}/" if entry.is_dir else f"{quoted(entry.path)} ({format_size(entry.size)})"


async def _restart(box: AsyncSandbox, _: Arguments) -> Reply:
    await box.restart()
    return Reply("Python has restarted. Variables and imports are gone; files are kept.")


TOOLS = (
    Tool(
        "run_code",
        "Run Python in a sandbox, as a notebook cell. Variables, imports and files last from call to call. "
        "Gives what was printed and the value of the last expression; long output is cut in the middle.",
        _RunCode,
        _run_code,
        (say_limits, say_network, say_folders, say_modules, say_commands, say_review),
        about_figures="Matplotlib figures come back as images.",
    ),
    Tool(
        "run_command",
        "Run a bash command in the sandbox. Each call is a new shell with no input; files last from call to call. "
        "Long output is cut in the middle.",
        _RunCommand,
        _run_command,
        (say_commands, say_limits, say_network, say_folders, say_review),
    ),
    Tool(
        "read_file",
        f"Read a text file in the sandbox, {_PAGE:,} characters at a time.",
        _ReadFile,
        _read_file,
        about_figures="A PNG or JPEG file comes back as an image.",
        is_read_only=True,
    ),
    Tool(
        "write_file",
        "Write a text file in the sandbox, making its folders and replacing any file that is there.",
        _WriteFile,
        _write_file,
        (say_folders, say_file_size, say_review),
    ),
    Tool(
        "list_files",
        "List a folder in the sandbox, with the size of each file.",
        _ListFiles,
        _list_files,
        (say_folders,),
        is_read_only=True,
    ),
    Tool(
        "restart",
        "Restart the sandbox's Python, ending any cell that runs. Variables and imports are lost; files are kept.",
        Arguments,
        _restart,
    ),
)
