"""Gathers the public names for the package root."""

from stockade.backends.native.backend import NativeBackend
from stockade.errors import (
    ApprovalDenied,
    BackendUnavailable,
    CloseReason,
    FileError,
    InvalidArgument,
    PolicyError,
    PolicyViolation,
    SandboxClosed,
    StockadeError,
)
from stockade.policy import Mount, Policy
from stockade.results import ChangedFile, Execution, ExecutionError, FileInfo, Outcome, Result, Transfer
from stockade.sandbox.facades import AsyncProcess, AsyncSandbox, Process, Sandbox
from stockade.sandbox.session import SandboxInfo, SandboxStatus

__all__ = [
    "ApprovalDenied",
    "AsyncProcess",
    "AsyncSandbox",
    "BackendUnavailable",
    "ChangedFile",
    "CloseReason",
    "Execution",
    "ExecutionError",
    "FileError",
    "FileInfo",
    "InvalidArgument",
    "Mount",
    "NativeBackend",
    "Outcome",
    "Policy",
    "PolicyError",
    "PolicyViolation",
    "Process",
    "Result",
    "Sandbox",
    "SandboxClosed",
    "SandboxInfo",
    "SandboxStatus",
    "StockadeError",
    "Transfer",
]
