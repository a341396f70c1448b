"""Gathers the public names for the package root."""

from stockade.backends.docker.backend import DockerBackend, PodmanBackend
from stockade.backends.gvisor.backend import GvisorBackend
from stockade.backends.microvm.firecracker import FirecrackerBackend
from stockade.backends.microvm.qemu import QemuBackend
from stockade.backends.native.backend import NativeBackend
from stockade.errors import (
    ApprovalDenied,
    AuditError,
    BackendUnavailable,
    CloseReason,
    FileError,
    InvalidArgument,
    PolicyError,
    PolicyViolation,
    SandboxClosed,
    StockadeError,
)
from stockade.findings import Denial, Finding, Severity
from stockade.gate.analysis import analyze
from stockade.gate.approval import ApprovalRequest, Decision
from stockade.gate.audit.log import AuditLog, AuditRecord, Verification
from stockade.policy import Mount, Policy
from stockade.results import ChangedFile, Execution, ExecutionError, FileInfo, Outcome, Result, Transfer
from stockade.sandbox.facades import AsyncProcess, AsyncSandbox, Process, Sandbox
from stockade.sandbox.session import SandboxInfo, SandboxStatus

__all__ = [
    "ApprovalDenied",
    "ApprovalRequest",
    "AsyncProcess",
    "AsyncSandbox",
    "AuditError",
    "AuditLog",
    "AuditRecord",
    "BackendUnavailable",
    "ChangedFile",
    "CloseReason",
    "Decision",
    "Denial",
    "DockerBackend",
    "Execution",
    "ExecutionError",
    "FileError",
    "FileInfo",
    "Finding",
    "FirecrackerBackend",
    "GvisorBackend",
    "InvalidArgument",
    "Mount",
    "NativeBackend",
    "Outcome",
    "PodmanBackend",
    "Policy",
    "PolicyError",
    "PolicyViolation",
    "Process",
    "QemuBackend",
    "Result",
    "Sandbox",
    "SandboxClosed",
    "SandboxInfo",
    "SandboxStatus",
    "Severity",
    "StockadeError",
    "Transfer",
    "Verification",
    "analyze",
]
