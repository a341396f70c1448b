"""What becomes of a call that needs approval, where the client cannot ask a person."""

from collections.abc import Collection

from stockade.gate.approval import POLICY, Decision
from stockade.policy import Policy

_CANNOT_ASK = "this MCP client cannot ask a person, as it lacks elicitation"
NO_CONNECTION = Decision(False, POLICY, f"{_CANNOT_ASK}; the operator may list the host with `--allow-domain`")


def at_stake(policy: Policy, env: Collection[str]) -> list[str]:
    """What flagged code could harm or misuse beyond its own sandbox. Whatever else reaches out belongs here too.

    A project does not count, since nothing of it reaches the host unless a person applies it.
    """
    found = {
        "a writable mount": any(mount.writable for mount in policy.mounts),
        "network access": bool(policy.allowed_domains),
        "a secret": bool(policy.secrets),
        "`--env` values, which may be secrets": bool(env),
    }
    return [what for what, is_there in found.items() if is_there]


def decide(policy: Policy, env: Collection[str]) -> Decision:
    if policy.review != "auto":
        why = f'`review` is "{policy.review}"'
    elif stakes := at_stake(policy, env):
        why = f"the sandbox has {' and '.join(stakes)}"
    else:
        return Decision(True, POLICY, f"{_CANNOT_ASK}, and the sandbox reaches nothing outside itself")
    return Decision(False, POLICY, f"{_CANNOT_ASK}, and {why}; the operator may choose `--review log`")
