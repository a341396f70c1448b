"""Takes random steps with sandboxes and with a model of them. Its arguments are a seed, a count and perhaps a project.

It is a program of its own, so that all that its process holds at the end was left by these steps.
"""

import copy
import gc
import os
import random
import signal
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support.cells import value
from support.host import alive, cgroups_of, descendants, eventually, open_paths

from stockade import NativeBackend, Sandbox, SandboxClosed, Snapshot, home
from stockade.bench.work import settle
from stockade.linux import syscalls_unsafe

MOST_SANDBOXES, MOST_SNAPSHOTS = 4, 5
WEIGHTS = {
    "run": 25,
    "write": 15,
    "snapshot": 12,
    "fork": 8,
    "rollback": 12,
    "pause": 12,
    "save": 3,
    "kill": 8,
    "start_a_command": 2,
    "check": 8,
}
PATHS = ("a", "b", "folder/c", "/tmp/d", "/home/user/e")
LOOK = f"import os; print({{p: open(p).read() for p in {PATHS} if os.path.exists(p)}}, end='')"


@dataclass
class State:
    items: dict[int, list[int]] = field(default_factory=dict)  # a variable, by kernel
    files: dict[str, str] = field(default_factory=dict)


@dataclass
class Modelled:
    box: Sandbox
    state: State
    has_command: bool = False
    is_dead: bool = False


class Walk:
    def __init__(self, seed, project):
        self.random = random.Random(seed)
        self.keys = {"backend": NativeBackend(spares=0), "project": project}
        self.boxes, self.snapshots, self.saved = [], [], {}

    def step(self):
        if not self.boxes:
            self.boxes.append(Modelled(Sandbox(**self.keys), State()))
        it = self.random.choice(self.boxes)
        (name,) = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        if it.is_dead and name not in ("rollback", "kill"):
            with pytest.raises(SandboxClosed):
                it.box.pause() if name == "pause" else it.box.snapshot()
            name = "rollback"
        getattr(self, name)(it)
        return name

    def run(self, it):
        kernel, number = self.random.choice((0, 0, 1)), self.random.randrange(1000)
        (items := it.state.items.setdefault(kernel, [])).append(number)
        code = f"globals().setdefault('items', []).append({number}); print(items, end='')"
        assert value(it.box, code, kernel=kernel) == repr(items)

    def write(self, it):
        path, text = self.random.choice(PATHS), str(self.random.random())
        if path in it.state.files and self.random.random() < 0.3:
            it.box.files.remove(path)
            del it.state.files[path]
        else:
            it.box.files.write(path, text)
            it.state.files[path] = text

    def start_a_command(self, it):
        it.box.commands.start(["sleep", "600"])
        it.has_command = True

    def snapshot(self, it):
        is_portable = self.random.random() < 0.3
        taken = it.box.snapshot(portable=is_portable)
        assert (taken.exact, bool(taken.lost)) == (not is_portable, it.has_command), taken.lost
        self.snapshots.append((taken, copy.deepcopy(it.state)))
        if len(self.snapshots) > MOST_SNAPSHOTS:
            self.snapshots.pop(self.random.randrange(MOST_SNAPSHOTS))[0].close()

    def any_snapshot(self):
        return self.random.choice([*self.snapshots, *self.saved.items()])

    def fork(self, it):
        if self.snapshots and self.random.random() < 0.6:
            taken, state = self.any_snapshot()
            child = Sandbox(snapshot=taken, **self.keys)
        else:
            child, state = it.box.fork(), it.state
        self.boxes.append(Modelled(child, copy.deepcopy(state)))
        if len(self.boxes) > MOST_SANDBOXES:
            self.close(self.random.choice(self.boxes))

    def rollback(self, it):
        if not self.snapshots:
            self.close(it)
            return
        taken, state = self.any_snapshot()
        it.box.rollback(taken)
        it.state, it.has_command, it.is_dead = copy.deepcopy(state), False, False

    def pause(self, it):
        it.box.pause()
        assert (it.box.status, it.box._core.guest.destroyed.done()) == ("paused", not it.has_command)

    def save(self, _):
        if self.snapshots:
            (taken, state), name = self.random.choice(self.snapshots), self.random.choice("xy")
            taken.save(name)
            self.saved[name] = state

    def kill(self, it):
        what = self.random.choice(("kernel", "supervisor", "sandbox"))
        if what == "sandbox" or it.is_dead:
            self.close(it)
        elif what == "kernel":
            assert not it.box.run_code("import os; os.kill(os.getpid(), 9)").state_kept
            it.state.items.pop(0, None)
        else:
            it.box.resume()
            syscalls_unsafe.pidfd_send_signal(it.box._core.instance._supervisor, signal.SIGKILL)
            it.is_dead = eventually(lambda: it.box.status == "closed")

    def check(self, it):
        assert value(it.box, LOOK) == repr({path: it.state.files[path] for path in PATHS if path in it.state.files})
        for kernel in {0, *it.state.items}:
            seen = value(it.box, "print(globals().get('items'), end='')", kernel=kernel)
            assert seen == repr(it.state.items.get(kernel))

    def close(self, it):
        if not it.is_dead and self.random.random() < 0.7:
            self.check(it)
        it.box.close()
        self.boxes.remove(it)

    def end(self):
        while self.boxes:
            self.close(self.boxes[0])
        for taken, _ in self.snapshots:
            taken.close()
        assert Snapshot.list() == sorted(self.saved)
        for name in self.saved:
            Snapshot.remove(name)


def held():
    settle()
    gc.collect()
    links = map(os.path.basename, open_paths())
    return {
        "descriptors": Counter(each.partition(":[")[0] for each in links if not each.startswith("audit")),
        "processes": len(alive(descendants(os.getpid()))),
        "cgroups": len(cgroups_of(os.getpid())),
        "files": sorted(Path(home.state_folder(), "snapshots").glob("*")),
    }


def main(seed, count, project=None):
    walk = Walk(int(seed), project)
    with Sandbox(**walk.keys) as box:  # so that the jail, which stays for the next sandbox, is there
        box.run_code("1")
        box.snapshot().close()
    del box
    before = held()
    steps = Counter(walk.step() for _ in range(int(count)))
    walk.end()
    assert steps.keys() == WEIGHTS.keys()
    assert eventually(lambda: held() == before), (before, held())
    print(os.getpid(), *descendants(os.getpid()))


if __name__ == "__main__":
    main(*sys.argv[1:])
