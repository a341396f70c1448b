"""Looks for what a process that uses Stockade has leaked. Call these in that process."""

import collections
import contextlib
import ctypes
import gc
import os
import threading
from pathlib import Path

from support.host import alive, cgroups_of, descendants, eventually, proc_text, status_of

from stockade import AuditLog, backends, runtime
from stockade.bench.work import settle
from stockade.sandbox.pool import Pool

PR_SET_CHILD_SUBREAPER = 36
# How much each may grow between the first and the last of the quiet moments that are compared.
SLACK = {"caller_kib": 4096, "jail_kib": 2048, "objects": 1000, "jail_descriptors": 4}
ACTIONS = ("code", "command", "file")
TIMEOUT = 30


def adopt_orphans():
    """So that a process that has lost its parent is still among our descendants."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot become a subreaper")


def birth(pid):
    """Sorts a parent before its children."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]), -len(descendants(pid))
    return float("inf"), 0


def census():
    """Counts, once two in a row agree: a spare goes on loading for a moment after it is ready."""
    last = [None]

    def steady():
        settle()
        last.append(_count())
        return last[-1] == last[-2]

    gc.collect()
    eventually(steady)
    return {**last[-1], "caller_kib": _private_kib(os.getpid()), "objects": len(gc.get_objects())}


def _count():
    family = descendants(os.getpid())
    return {
        "processes": len(family),
        "cgroups": len(cgroups_of(os.getpid())),
        "descriptors": len(_descriptors("self")),
        "jail_descriptors": sum(len(_descriptors(pid)) for pid in family),
        "jail_kib": sum(map(_private_kib, family)),
    }


def growth(censuses):
    first, last = censuses[0], censuses[-1]
    grown = [name for name in first if last[name] > first[name] + SLACK.get(name, 0)]
    return [f"{name} grew from {first[name]} to {last[name]}" for name in grown]


def after_shutdown(folder):
    """Ends the spares and the jails, as five idle minutes would, and lists what is still there."""

    async def release():
        await runtime.current().local(Pool).release(backends.choose("native"))

    runtime.run_blocking(release())
    gc.collect()
    return {
        "processes": {f"{pid} {proc_text(pid, 'cmdline')[-80:]}" for pid in alive(descendants(os.getpid()))},
        "cgroups": set(map(str, cgroups_of(os.getpid()))),
        "mounts": set(Path("/proc/self/mountinfo").read_text().splitlines()),
        "descriptors": collections.Counter(name.partition(":")[0] for name in _descriptors("self")),
        "threads": {each.name for each in threading.enumerate() if not each.name.startswith("asyncio")},
        "files": {str(path) for path in folder.rglob("*")},
    }


def leftovers(before, folder):
    def find():
        after = after_shutdown(folder)
        left = {name: after[name] - before[name] for name in after}
        left.update(processes=after["processes"], cgroups=after["cgroups"])
        return [f"{name} left: {sorted(found)[:10]}" for name, found in left.items() if found]

    return [] if eventually(lambda: not find(), TIMEOUT) else find()


def audit():
    """The number of records, and what is wrong with them: whatever began must have ended exactly once."""
    log, under_way, problems = AuditLog(), set(), []
    for record in log.records():
        if record.kind == "sandbox" or (record.kind in ACTIONS and record.body["decision"]["allow"]):
            under_way.add(record.id)
        elif record.kind in ("outcome", "closed"):
            if record.id not in under_way:
                problems.append(f"record {record.seq} ends what is not under way")
            under_way.discard(record.id)
    problems += [f"never ended: {next(log.records(id=each))}" for each in sorted(under_way)[:10]]
    verification = log.verify()
    return verification.records, problems + ([] if verification else [verification.problem])


def _descriptors(pid):
    """Only root can see those of a supervisor."""
    names = []
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                names.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return names


def _private_kib(pid):
    status = status_of(pid)
    return sum(int(status[name][0]) for name in ("RssAnon", "RssShmem") if name in status)
