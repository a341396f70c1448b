"""Stockade runs an AI agent's code in a disposable sandbox, under a least-privilege policy.

Each public name loads on first use, which keeps `import stockade` quick. Type checkers read `__init__.pyi`.
"""

__version__ = "0.1.0"

_EXPORTS = {
    "backends.docker.backend": "DockerBackend PodmanBackend",
    "backends.e2b.backend": "E2BBackend",
    "backends.gvisor.backend": "GvisorBackend",
    "backends.kubernetes.backend": "KubernetesBackend",
    "backends.landlock.backend": "LandlockBackend",
    "backends.microvm.backend": "FirecrackerBackend QemuBackend",
    "backends.native.backend": "NativeBackend",
    "backends.schedulers.pbs": "PbsBackend",
    "backends.schedulers.slurm": "SlurmBackend",
    "batch.jobs": "Job JobResult",
    "batch.running": "run_many run_many_async",
    "desktop.facades": "AsyncDesktop Desktop",
    "desktop.screen": "Observation",
    "errors": (
        "ApprovalDenied AuditError BackendUnavailable CloseReason Conflict DesktopError FileError InvalidArgument "
        "MissingExtra MissingKernel PolicyError PolicyViolation SandboxClosed SnapshotError StockadeError"
    ),
    "analysis": "analyze",
    "gate.approval": "ApprovalRequest Decision",
    "gate.audit.log": "AuditLog AuditRecord Verification",
    "policy": "Mount Policy Secret",
    "results": (
        "ChangedFile Denial Execution ExecutionError FileInfo Finding Outcome Restored Result Severity Transfer Usage"
    ),
    "sandbox.snapshot": "Snapshot",
    "sandbox.base": "BaseSandbox",
    "sandbox.project.changes": "Change Changes",
    "sandbox.record": "EnvironmentType SandboxInfo SandboxStatus",
    "sandbox.facades": (
        "AsyncPort AsyncProcess AsyncSandbox KubernetesSandbox LocalSandbox McpServers Port Process Sandbox "
        "SuperSandbox"
    ),
    "sandbox.tools.model": "ActionResult Context ToolImage",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'stockade' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"stockade.{_MODULES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
