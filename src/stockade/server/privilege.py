"""Commands that count on being root, as they can in E2B's sandboxes."""

from stockade.results import Denial
from stockade.shell import ShellSyntaxError, invocations

NO_ROOT = "Everything runs as `user`. The operator can put what you need into the template."
_LONGEST_READ = 8000


def sudo_refusal(command: str | list[str]) -> Denial | None:
    """A courtesy: sudo cannot work in a sandbox anyway. A script that may have another way is left to try."""
    text = command if isinstance(command, str) else " ".join(command)
    if "sudo" not in text or len(text) > _LONGEST_READ or any(word in text for word in ("||", "if ", "command -v")):
        return None
    try:
        if not any(each.name == "sudo" for each in invocations(command)):
            return None
    except ShellSyntaxError:
        return None
    return Denial("root", "sudo", f"This server does not offer root or sudo. {NO_ROOT}")
