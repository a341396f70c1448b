"""The order of the doctor's work: look at the host, start a sandbox, then try its walls."""

from stockade.backends import without_spares
from stockade.cli.doctor import canaries, engines, host
from stockade.cli.doctor.report import Report, Verdict
from stockade.errors import StockadeError
from stockade.sandbox.facades import Sandbox

_HOLDERS = {
    "affinity": "the kernel, by pinning the sandbox to its cores",
    "rlimit": "the kernel, by an rlimit",
    "tmpfs": "the kernel, by the size of a tmpfs",
}
_CGROUP_FIX = "Run in a systemd user session, or set STOCKADE_CGROUP to a cgroup v2 folder that is delegated to you."


def examine(backend_name: str) -> Report:
    verdicts = host.verdicts()
    # Planted before any sandbox starts, or there would be nothing for it to inherit.
    with canaries.planted() as planted:
        try:
            backend = without_spares(backend_name)
            box = Sandbox(backend=backend)
        except StockadeError as error:
            return Report(
                verdicts, Verdict("sandbox", "fail", "it cannot start", str(error)), backends=engines.verdicts()
            )
        with box:
            info = box.info()
            checks = canaries.check_walls(box, planted) + canaries.check_limits(box, backend)
    if info.backend == "native":
        verdicts.append(_cgroups(set(info.limits.values())))
    limits = [_limit(name, holder) for name, holder in info.limits.items()]
    limits += [Verdict(name, "ok", "Stockade, on the host") for name in ("max_output", "timeout")]
    return Report(
        verdicts, Verdict("sandbox", "ok", f"starts on the {info.backend} backend"), limits, checks, engines.verdicts()
    )


def _cgroups(holders: set[str]) -> Verdict:
    if used := sorted(each for each in holders if each.startswith("cgroup")):
        return Verdict("cgroups", "ok", ", ".join(used))
    return Verdict("cgroups", "warn", "none that Stockade may use", _CGROUP_FIX)


def _limit(name: str, holder: str) -> Verdict:
    if holder == "watchdog":
        return Verdict(name, "warn", "a watchdog, which samples, so a burst can overshoot", _CGROUP_FIX)
    return Verdict(
        name, "ok", _HOLDERS.get(holder, f"the kernel, by {holder}" if holder.startswith("cgroup") else holder)
    )
