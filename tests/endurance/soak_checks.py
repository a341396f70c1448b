"""Looks for what a process that uses Stockade has leaked. Call these in that process."""

import collections
import contextlib
import ctypes
import gc
import os
import threading
from pathlib import Path

from soak_work import SECRET_PREFIX, TOKEN
from support.host import alive, cgroups_of, descendants, eventually, proc_text, status_of

from stockade import AuditLog, backends, runtime
from stockade.bench.work import settle
from stockade.sandbox.pool import Pool

PR_SET_CHILD_SUBREAPER = 36
# How much each may grow between the first and the last of the quiet moments that are compared.
SLACK = {"caller_kib": 4096, "jail_kib": 2048, "objects": 1000, "jail_descriptors": 4}
ACTIONS = ("code", "command", "input", "file", "tool", "connection", "control")
WITH_NO_OUTCOME = ("kill the ", "save the snapshot", "remove the snapshot", "discard the changes")
# Stockade makes these folders at their first use. What they hold does count.
STORES = ("applied", "changes", "snapshots")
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


def drop_spares():
    """Which spares stand depends on the last policies used, and on the clock."""

    async def drop():
        pool = runtime.current().local(Pool)
        for key in list(pool._spares):
            pool._drop(key)

    runtime.run_blocking(drop())
    settle()  # for those that were still starting
    settle()


def census():
    drop_spares()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that is free would count
    return {**census_of(os.getpid()), "objects": len(gc.get_objects())}


def census_of(caller):
    """Counts, once two in a row agree and no process waits for a core: on a busy host, one may be half way for long."""
    last = [None]

    def steady():
        family = descendants(caller)
        last.append(_count(caller, family))
        return last[-1] == last[-2] and not any(status_of(pid).get("State", "R")[0] in "RD" for pid in family)

    eventually(steady, TIMEOUT)
    return {**last[-1], "caller_kib": _private_kib(caller)}


def _count(caller, family):
    return {
        "processes": len(family),
        "cgroups": len(cgroups_of(caller)),
        "descriptors": len(_descriptors(caller)),
        "jail_descriptors": sum(len(_descriptors(pid)) for pid in family),
        "jail_mounts": sum(len(mounts(pid, Path.cwd())) for pid in family),
        "jail_kib": sum(map(_private_kib, family)),
    }


def mounts(pid, folder):
    """Only those that name our folder: other programs mount and unmount things meanwhile."""
    return {line for line in proc_text(pid, "mountinfo").splitlines() if str(folder) in line}


def growth(censuses, slack=SLACK):
    """From the most in the first third to the least in the last, so that no single count can raise a false alarm."""
    third = max(1, len(censuses) // 3)
    first = {name: max(each[name] for each in censuses[:third]) for name in censuses[0]}
    last = {name: min(each[name] for each in censuses[-third:]) for name in first}
    grown = [name for name in first if last[name] > first[name] + slack.get(name, 0)]
    return [f"{name} grew from {first[name]} to {last[name]}" for name in grown]


def after_shutdown(folder):
    """Ends the spares and the jails, as five idle minutes would, and lists what is still there."""

    async def release():
        for name in ("native", "landlock"):
            await runtime.current().local(Pool).release(backends.choose(name))

    runtime.run_blocking(release())
    gc.collect()
    return {
        "processes": {f"{pid} {proc_text(pid, 'cmdline')[-80:]}" for pid in alive(descendants(os.getpid()))},
        "cgroups": set(map(str, cgroups_of(os.getpid()))),
        "mounts": mounts("self", folder),
        "descriptors": collections.Counter(name.partition(":")[0] for name in _descriptors("self")),
        "threads": {each.name for each in threading.enumerate() if not each.name.startswith("asyncio")},
        "files": {str(path) for path in folder.rglob("*") if path.name not in STORES},
    }


def leftovers(before, folder):
    def find():
        after = after_shutdown(folder)
        left = {name: after[name] - before[name] for name in after}
        left.update(processes=after["processes"], cgroups=after["cgroups"])
        return [f"{name} left: {sorted(found)[:10]}" for name, found in left.items() if found]

    return [] if eventually(lambda: not find(), TIMEOUT) else find()


def audit():
    """The number of records, and what is wrong with them.

    Whatever began must have ended exactly once. No record holds a secret, and no trail the tokens of two jobs.
    """
    log, under_way, saved, tokens, problems = AuditLog(), set(), set(), {}, []
    for record in log.records():
        if _begins(record):
            under_way.add(record.id)
        elif record.kind in ("outcome", "closed"):
            if record.id not in under_way and record.id not in saved:
                problems.append(f"record {record.seq} ends what is not under way")
            under_way.discard(record.id)
            # One that a server has put on disk may still be killed there.
            (saved.add if record.body.get("reason") == "saved" else saved.discard)(record.id)
        if SECRET_PREFIX in (text := str(record.body)):
            problems.append(f"secret in record {record.seq}")
        if any(tokens.setdefault(record.sandbox, each) != each for each in TOKEN.findall(text)):
            problems.append(f"foreign token in record {record.seq}")
    del problems[30:]
    problems += [f"never ended: {next(log.records(id=each))}" for each in sorted(under_way)[:10]]
    verification = log.verify()
    return verification.records, problems + ([] if verification else [verification.problem])


def _begins(record):
    if record.kind not in ACTIONS:
        return record.kind == "sandbox"
    is_one_off = record.kind == "control" and record.body["code"].startswith(WITH_NO_OUTCOME)
    return record.body["decision"]["allow"] and not is_one_off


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
