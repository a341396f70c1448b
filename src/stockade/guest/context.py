"""The state that a supervisor's requests share."""

import os

from stockade.guest.changes import Workspace
from stockade.guest.children import Children
from stockade.guest.interpreters import Forks
from stockade.guest.link import Message
from stockade.guest.reactor import Reactor

WORKSPACE = "/workspace"


class Context:
    def __init__(self, reactor: Reactor, children: Children, forks: Forks, settings: Message) -> None:
        self.reactor = reactor
        self.children = children
        self.forks = forks
        self.base_env: dict[str, str] = settings["env"]
        self.cpus: float = settings["cpus"]
        # The sandbox's own cgroup file that counts memory kills, where the host cannot do the counting.
        self._kill_counter = next(filter(os.path.exists, settings.get("kill_counters", ())), None)
        self.workspace = Workspace(WORKSPACE, frozenset(settings["unchanging"]))
        # The rest arrives once the sandbox has an owner, since a spare is made before it has one.
        self.env: dict[str, str] = {}
        self.max_output = 0
        self.guard: Message | None = None
        self._last_tag = 0

    def new_tag(self) -> int:
        self._last_tag += 1
        return self._last_tag

    def memory_kills(self) -> int:
        if self._kill_counter is None:
            return 0
        with open(self._kill_counter, "rb") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(b"oom_kill "))

    def env_for(self, request: Message) -> dict[str, str]:
        return {**self.base_env, **self.env, **request["env"]}


def resolve(path: str) -> str:
    if path == "~" or path.startswith("~/"):
        return "/home/user" + path[1:]
    return os.path.join(WORKSPACE, path)
