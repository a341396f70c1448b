"""The policy in a model's words, so that it need not learn the rules by breaking them.

They name only paths that the sandbox has. A project's is the same on the host.
"""

from collections.abc import Sequence

from stockade.agents.change_tools import copied_folders
from stockade.policy import Policy
from stockade.policy.values import format_size, writable_workspace
from stockade.sandbox.facades import AnySandbox, offer_of

_MOST_NAMES = 30


def say_limits(policy: Policy) -> str:
    return (
        f"Limits: {policy.timeout:g} s a call, {format_size(policy.memory)} of memory, "
        f"{format_size(policy.disk)} of disk."
    )


def say_network(policy: Policy) -> str:
    if not policy.allowed_domains:
        return "There is no network, so nothing can be downloaded or installed."
    spoken = {"*": "any public address", "@ask": "other hosts if the user agrees"}
    spoken |= {"@pip": "the registries that pip and uv are set to", "@npm": "the registries that npm is set to"}
    text = f"The network reaches only: {_listed([spoken.get(each, each) for each in policy.allowed_domains])}."
    for name, secret in policy.secrets.items():
        text += f" ${name} stands for a credential, and works only in an auth header to {_listed(list(secret.hosts))}."
    return text


def say_workdir(policy: Policy) -> str:
    return f"Relative paths start at {policy.workdir}."


def say_folders(policy: Policy) -> str:
    own = writable_workspace(policy.paths)
    text = f"{say_workdir(policy)} Writable: {_listed([*own, '/home/user', '/tmp'])}."
    if copied := copied_folders(policy):
        what = "The user's project is" if copied == [policy.project] else "The user's folders are"
        text += f" {what} at {_listed(copied)}, as a writable copy: changes reach the user only if they apply them."
    if shared := [mount.guest for mount in policy.mounts if mount.writable]:
        text += f" Also writable, and changes there reach the user's real files: {_listed(shared)}."
    if shown := [mount.guest for mount in policy.mounts if not (mount.writable or mount.copy_on_write)]:
        text += f" The user's files, read-only: {_listed(shown)}."
    return text


def say_places(policy: Policy) -> str:
    """A description is fixed before "auto" has chosen, and `landlock` moves these folders with each rollback."""
    return "In code and commands use relative paths, ~ and mktemp: some hosts keep those folders elsewhere."


def say_project_packages(policy: Policy) -> str:
    return "Cells do not have the project's own packages; commands do." if policy.project else ""


def say_file_size(policy: Policy) -> str:
    return f"A file holds at most {format_size(policy.max_file_size)}."


def say_modules(policy: Policy) -> str:
    text = "" if not policy.package_set else f"Installed packages: {_listed(policy.package_set)}. "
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


def say_functions(sandbox: AnySandbox) -> str:
    if not (offer := offer_of(sandbox)):
        return ""
    text = "Code can call these with no import or await. They run outside the sandbox, and take and give JSON values."
    for function in offer.functions.values():
        summary = " ".join(function.doc.partition("\n\n")[0].split())
        text += f"\n{function}" + f"  # {summary}" * bool(summary)
    if offer.servers:
        text += f"\ntools.SERVER.NAME(...)  # for {_listed(offer.servers)}; print(tools.SERVER) lists a server's tools"
    return text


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
