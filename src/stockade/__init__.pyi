from stockade.analysis import analyze
from stockade.backends.docker.backend import DockerBackend, PodmanBackend
from stockade.backends.e2b.backend import E2BBackend
from stockade.backends.gvisor.backend import GvisorBackend
from stockade.backends.kubernetes.backend import KubernetesBackend
from stockade.backends.landlock.backend import LandlockBackend
from stockade.backends.microvm.backend import FirecrackerBackend, QemuBackend
from stockade.backends.native.backend import NativeBackend
from stockade.backends.schedulers.pbs import PbsBackend
from stockade.backends.schedulers.slurm import SlurmBackend
from stockade.batch.jobs import Job, JobResult
from stockade.batch.running import run_many, run_many_async
from stockade.desktop.facades import AsyncDesktop, Desktop
from stockade.desktop.screen import Observation
from stockade.errors import (
    ApprovalDenied,
    AuditError,
    BackendUnavailable,
    CloseReason,
    Conflict,
    DesktopError,
    FileError,
    InvalidArgument,
    MissingExtra,
    MissingKernel,
    PolicyError,
    PolicyViolation,
    SandboxClosed,
    SnapshotError,
    StockadeError,
)
from stockade.gate.approval import ApprovalRequest, Decision
from stockade.gate.audit.log import AuditLog, AuditRecord, Verification
from stockade.policy import Mount, Policy, Secret
from stockade.results import (
    ChangedFile,
    Denial,
    Execution,
    ExecutionError,
    FileInfo,
    Finding,
    Outcome,
    Restored,
    Result,
    Severity,
    Transfer,
    Usage,
)
from stockade.sandbox.base import BaseSandbox
from stockade.sandbox.facades import (
    AsyncPort,
    AsyncProcess,
    AsyncSandbox,
    KubernetesSandbox,
    LocalSandbox,
    McpServers,
    Port,
    Process,
    Sandbox,
    SuperSandbox,
)
from stockade.sandbox.project.changes import Change, Changes
from stockade.sandbox.record import EnvironmentType, SandboxInfo, SandboxStatus
from stockade.sandbox.snapshot import Snapshot
from stockade.sandbox.tools.model import ActionResult, Context, ToolImage

__version__: str
__all__ = [
    "ActionResult",
    "ApprovalDenied",
    "ApprovalRequest",
    "AsyncDesktop",
    "AsyncPort",
    "AsyncProcess",
    "AsyncSandbox",
    "AuditError",
    "AuditLog",
    "AuditRecord",
    "BackendUnavailable",
    "BaseSandbox",
    "Change",
    "ChangedFile",
    "Changes",
    "CloseReason",
    "Conflict",
    "Context",
    "Decision",
    "Denial",
    "Desktop",
    "DesktopError",
    "DockerBackend",
    "E2BBackend",
    "EnvironmentType",
    "Execution",
    "ExecutionError",
    "FileError",
    "FileInfo",
    "Finding",
    "FirecrackerBackend",
    "GvisorBackend",
    "InvalidArgument",
    "Job",
    "JobResult",
    "KubernetesBackend",
    "KubernetesSandbox",
    "LandlockBackend",
    "LocalSandbox",
    "McpServers",
    "MissingExtra",
    "MissingKernel",
    "Mount",
    "NativeBackend",
    "Observation",
    "Outcome",
    "PbsBackend",
    "PodmanBackend",
    "Policy",
    "PolicyError",
    "PolicyViolation",
    "Port",
    "Process",
    "QemuBackend",
    "Restored",
    "Result",
    "Sandbox",
    "SandboxClosed",
    "SandboxInfo",
    "SandboxStatus",
    "Secret",
    "Severity",
    "SlurmBackend",
    "Snapshot",
    "SnapshotError",
    "StockadeError",
    "SuperSandbox",
    "ToolImage",
    "Transfer",
    "Usage",
    "Verification",
    "analyze",
    "run_many",
    "run_many_async",
]
