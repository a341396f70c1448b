"""Turns the flags of `stockade mcp` into what the server offers."""

import functools
import re

from stockade.agents.desktop_tools import desktop_tools
from stockade.agents.toolbox import choose
from stockade.agents.tools import TOOLS
from stockade.cli import launch
from stockade.cli.mcp_desktop import Screen
from stockade.cli.options import LaunchOptions
from stockade.cli.printing import Printer
from stockade.cli.terminal import code_line, one_line
from stockade.cli.uploads import uploader
from stockade.desktop.facades import AsyncDesktop
from stockade.desktop.screen import with_desktop_limits
from stockade.gate.approval import ApprovalRequest, Decision
from stockade.gate.audit.store import user_name
from stockade.mcp_server.clients import AsyncApprover, Offer
from stockade.sandbox.facades import AsyncSandbox

_SUBJECTS = {"code": "run this code", "command": "run this command", "file": "make this file call"}


def make_offer(
    options: LaunchOptions, tool_names: list[str] | None, printer: Printer, screen: Screen | None = None
) -> Offer:
    tools = choose(tool_names or None, [*TOOLS, *(desktop_tools(screen.size) if screen else ())])
    policy, env, metadata, uploads, backend, image = launch.read_options(options, printer)
    upload_to = uploader(uploads, printer)
    kind = functools.partial(AsyncDesktop, size=screen.size) if screen else AsyncSandbox
    if screen:
        policy = with_desktop_limits(policy)  # here too, since the tools' descriptions state them

    def make(approver: AsyncApprover | None, labels: dict[str, str]) -> AsyncSandbox:
        return kind(policy, backend=backend, image=image, env=env, metadata=labels | metadata, approver=approver)

    async def start(ask_client: AsyncApprover, labels: dict[str, str]) -> AsyncSandbox:
        is_uploading = True

        async def approver(request: ApprovalRequest) -> Decision:
            if is_uploading and not any(finding.is_flagged for finding in request.findings):
                return Decision(True, user_name(), "asked for on the command line")
            return await ask_client(request)

        box = make(approver, labels)
        try:
            await box.start()
            await upload_to(box.files)
            # The sandbox that only proves the flags at start-up has no client, and is closed at once.
            if screen and screen.is_watched and "mcp_client" in labels and isinstance(box, AsyncDesktop):
                printer.notice(f"Watch the desktop {box.sandbox_id} at {await box.watch()}")
        except BaseException:
            await box.close()
            raise
        is_uploading = False
        return box

    make(None, {})  # starts nothing, but refuses a bad flag now rather than at the first call
    return Offer(policy=policy, tools=tools, start=start, word_question=word_question)


def word_question(request: ApprovalRequest) -> str:
    """All that the model wrote is spelled out and fenced, since a host may show this as Markdown or in a terminal."""
    flagged = [finding for finding in request.findings if finding.is_flagged]
    reasons = [one_line(str(finding)) for finding in flagged] or ["The policy asks about everything."]
    details = [one_line(f"{name}: {value!a}") for name, value in request.details.items()]
    code = [f"{number:>3} | {code_line(line)}" for number, line in enumerate(request.code.split("\n"), 1)]
    body = "\n".join([*reasons, *details, "", *code])
    fence = "`" * (1 + max(map(len, re.findall("`{2,}", body)), default=2))
    subject = _SUBJECTS.get(request.kind, "do this")
    return f"May the agent {subject} in its sandbox? (audit id {request.id[:8]})\n\n{fence}\n{body}\n{fence}"
