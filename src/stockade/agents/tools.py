"""The table of tools. None takes an environment, or anything else that could widen the policy."""

import asyncio
from typing import Annotated

from msgspec import Meta

from stockade.agents import change_tools, command_tools, file_tools, replies
from stockade.agents.checkpoints import CHECKPOINT, MOST_CHECKPOINTS, ROLLBACK, Checkpoint, Checkpoints, Rollback
from stockade.agents.command_tools import MOST_JOBS, Jobs
from stockade.agents.descriptions import (
    say_commands,
    say_file_size,
    say_folders,
    say_limits,
    say_modules,
    say_network,
    say_places,
    say_project_packages,
    say_review,
    say_workdir,
)
from stockade.agents.replies import Reply
from stockade.agents.scripts.search import MOST_MATCHES
from stockade.agents.tool import PAGE, Arguments, Stateful, Tool
from stockade.policy.values import format_size
from stockade.sandbox.facades import AsyncSandbox

SHARE_FILE = "share_file"


class _RunCode(Arguments):
    code: Annotated[str, Meta(description="Python source.")]


async def _run_code(box: AsyncSandbox, given: _RunCode) -> Reply:
    return await replies.of_execution(box, await box.run_code(given.code))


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
        (say_limits, say_network, say_folders, say_places, say_project_packages, say_modules, say_commands, say_review),
        about_figures="Matplotlib figures come back as images.",
        has_functions=True,
    ),
    Tool(
        "run_command",
        "Run a bash command in the sandbox. Each call is a new shell with no input; files last from call to call. "
        "Long output is cut in the middle.",
        command_tools.RunCommand,
        command_tools.run_command,
        (say_commands, say_limits, say_network, say_folders, say_places, say_review),
    ),
    Tool(
        "read_file",
        f"Read a text file in the sandbox, {PAGE:,} characters at a time. "
        "With start_line or end_line it gives those lines of a file of any size, each after its number and a tab.",
        file_tools.ReadFile,
        file_tools.read_file,
        (say_workdir,),
        about_figures="A PNG or JPEG file comes back as an image.",
        is_read_only=True,
    ),
    Tool(
        "write_file",
        "Write a text file in the sandbox, making its folders and replacing any file that is there.",
        file_tools.WriteFile,
        file_tools.write_file,
        (say_folders, say_file_size, say_review),
    ),
    Tool(
        "list_files",
        "List a folder in the sandbox, with the size of each file.",
        file_tools.ListFiles,
        file_tools.list_files,
        (say_folders,),
        is_read_only=True,
    ),
    Tool(
        "restart",
        "Restart the sandbox's Python, ending any cell that runs. Variables and imports are lost; files are kept.",
        Arguments,
        _restart,
    ),
    Tool(
        "edit_file",
        "Replace exact text in a file in the sandbox. It has to occur once, unless replace_all is set. "
        "The file keeps its line ends and its mode.",
        file_tools.EditFile,
        Stateful(asyncio.Lock, file_tools.edit_file),
        (say_folders, say_review),
    ),
    Tool(
        "search_files",
        f"Find text in the sandbox's files, as up to {MOST_MATCHES} lines of path:line:text, or find files by a glob. "
        "It passes over .git, links, binary files and whatever .gitignore covers.",
        file_tools.SearchFiles,
        file_tools.search_files,
        (say_workdir,),
        is_read_only=True,
    ),
    Tool(
        "start_job",
        "Start a bash command in the background, such as a server or a long test run, and give the job's number. "
        f"It runs until it ends, is stopped or the sandbox closes. {MOST_JOBS} may run at once.",
        command_tools.StartJob,
        Stateful(Jobs, Jobs.start),
        (say_commands, say_network, say_workdir, say_places, say_review),
    ),
    Tool(
        "read_job",
        "Give what a background job has printed since it was last read, and whether it has ended.",
        command_tools.ReadJob,
        Stateful(Jobs, Jobs.read),
        is_read_only=True,
    ),
    Tool(
        "stop_job",
        "Kill a background job and all that it started, and give the rest of its output.",
        command_tools.StopJob,
        Stateful(Jobs, Jobs.stop),
    ),
    Tool(
        CHECKPOINT,
        "Remember the sandbox's variables and files as they are now, before a step that you may want to undo. "
        f"It says what it cannot hold, such as background jobs. The latest {MOST_CHECKPOINTS} are kept.",
        Checkpoint,
        Stateful(Checkpoints, Checkpoints.take),
        needs_snapshots=True,
    ),
    Tool(
        ROLLBACK,
        "Put the sandbox's variables and files back to a checkpoint, which stays for another time. Every background "
        "job ends. Nothing outside the sandbox is undone, such as a request that was sent or a user's real file.",
        Rollback,
        Stateful(Checkpoints, Checkpoints.roll_back),
        needs_snapshots=True,
    ),
    Tool(
        "show_changes",
        "Show how your copy of the user's files differs from theirs: a summary, then a patch, "
        f"{PAGE:,} characters at a time. Only the user can apply the changes.",
        change_tools.ShowChanges,
        change_tools.show_changes,
        (say_workdir,),
        is_read_only=True,
        suits=lambda policy: bool(change_tools.copied_folders(policy)),
    ),
    Tool(
        SHARE_FILE,
        f"Hand the user a file from the sandbox, of up to {format_size(file_tools.LARGEST_SHARED)}, as an attachment. "
        "For a folder, make an archive first.",
        file_tools.ShareFile,
        file_tools.share_file,
        (say_workdir,),
        is_read_only=True,
    ),
)
