"""Every refusal that the API gives, and the one place where the core's errors become one."""

import errno
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse, Response

from stockade import errors
from stockade.results import Denial
from stockade.server.credentials import StateFileError
from stockade.shell import ShellSyntaxError, invocations

# A reply's header that becomes the phrase after its status, which ASGI has no other way to set.
PHRASE = "x-status-phrase"
# The SDKs look for these phrases to tell a sandbox that has ended from a fault.
_GONE = "was not found"
_ENDED_MEANWHILE = "The sandbox was killed or reached its end of life while the request was in flight."

_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    405: "unimplemented",
    408: "deadline_exceeded",
    409: "already_exists",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    507: "resource_exhausted",
}
_FILE_STATUSES = {
    errno.ENOENT: 404,
    errno.EEXIST: 409,
    errno.EACCES: 403,
    errno.EPERM: 403,
    errno.EROFS: 403,
    errno.EFBIG: 413,
    errno.ENOSPC: 507,
    errno.EDQUOT: 507,
}
NO_ROOT = "Everything runs as `user`. The operator can put what you need into the template."
_LONGEST_COMMAND = 8000


class Problem(Exception):
    """An answer that is not a success. `reason` is a short fixed word, fit to label a metric."""

    def __init__(self, status: int, message: str, *, reason: str = "", rpc_code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message.encode(errors="replace").decode()
        self.reason = reason or HTTPStatus(status).name.lower()
        self.rpc_code = rpc_code or _RPC_CODES.get(status, "invalid_argument" if status < 500 else "internal")

    def as_rpc(self) -> dict[str, str]:
        return {"code": self.rpc_code, "message": self.message}

    def response(self, *, for_rpc: bool = False) -> Response:
        body = self.as_rpc() if for_rpc else {"code": self.status, "message": self.message}
        # Or the SDK would try again for a while, and a refusal would not be quick.
        return JSONResponse(body, self.status, {"Should-Retry": "false"})


def not_offered(feature: str, instead: str = "") -> Problem:
    message = f"This server does not offer {feature}. {instead}".rstrip()
    return Problem(400, message, reason="not_offered", rpc_code="unimplemented")


def malformed(place: str, fault: str) -> Problem:
    return Problem(400, f"{place}: {fault}.", reason="malformed")


def not_valid(faults: Sequence[Mapping[str, Any]]) -> Problem:
    """From pydantic's errors. The values stay out of the message, since one may be a secret."""
    named = [f"{'.'.join(str(step)[:60] for step in each['loc'][:8]) or 'body'}: {each['msg']}." for each in faults[:3]]
    return Problem(400, " ".join(named), reason="malformed")


def no_such_sandbox(sandbox_id: str, status: int, ending: str = "") -> Problem:
    """The control plane says 404, and a sandbox's own routes say 502."""
    return Problem(status, f"The sandbox {sandbox_id[:100]!r} {_GONE}. {ending}".rstrip(), reason="no_such_sandbox")


def explained(ending: errors.SandboxClosed) -> str:
    """With the SDKs' names for the cure."""
    if ending.reason == errors.CloseReason.SAVED:
        return f"It was put on disk, because {ending.detail}. Sandbox.connect() goes on with it."
    return str(ending).replace("lifetime ran out (`lifetime` or set_lifetime()", "timeout ran out (set_timeout()")


def file_problem(error: OSError, path: str | None) -> Problem:
    where = f"{path}: " if path else ""
    return Problem(_FILE_STATUSES.get(error.errno or 0, 400), f"{where}{error.strerror}", reason="file")


def problem_for(error: Problem | errors.StockadeError) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, errors.FileError):
        return file_problem(error, error.filename)
    if isinstance(error, errors.PolicyViolation):
        return Problem(403, f"Refused by the policy. {error}", reason="policy")
    if isinstance(error, errors.ApprovalDenied):
        return Problem(403, str(error), reason="not_approved")
    if isinstance(error, errors.SandboxClosed):
        return Problem(502, f"{_ENDED_MEANWHILE} {explained(error)} (It {_GONE}.)", reason="sandbox_ended")
    if isinstance(error, errors.AuditError):
        return Problem(503, str(error), reason="unavailable")
    if isinstance(error, errors.BackendUnavailable | errors.SnapshotError):  # the SDKs answer a 503 with "please retry"
        return Problem(500, str(error), reason="unavailable")
    if isinstance(error, StateFileError):  # its message has a host path, and the caller has shown no key yet
        cure = "`stockade keys list` or `stockade operators list` there says why."
        return Problem(503, f"The server cannot read its credentials. {cure}", reason="unavailable")
    return Problem(400, str(error))


def sudo_refusal(command: str | list[str]) -> Denial | None:
    """Only gives a clearer error: sudo works in E2B but never here. A script that may have a fallback is let run."""
    text = command if isinstance(command, str) else " ".join(command)
    if "sudo" not in text or len(text) > _LONGEST_COMMAND or any(word in text for word in ("||", "if ", "command -v")):
        return None
    try:
        if not any(each.name == "sudo" for each in invocations(command)):
            return None
    except ShellSyntaxError:
        return None
    return Denial("root", "sudo", f"This server does not offer root or sudo. {NO_ROOT}")
