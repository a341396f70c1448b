import errno
import pickle

import pytest

import stockade
from stockade import CloseReason, FileError, SandboxClosed, StockadeError
from stockade.errors import file_error

ERRORS = [
    StockadeError("message"),
    stockade.InvalidArgument("message"),
    stockade.PolicyError("message"),
    stockade.PolicyViolation("message", "max_lifetime"),
    stockade.ApprovalDenied("message"),
    stockade.AuditError("message"),
    stockade.BackendUnavailable("message"),
    stockade.MissingExtra("message"),
    stockade.MissingKernel("message"),
    stockade.DesktopError("message"),
    stockade.SnapshotError("message"),
    stockade.Conflict(["a.txt"]),
    SandboxClosed(CloseReason.PROTOCOL, "detail"),
    file_error(errno.ENOENT, "No such file", "a.txt"),
    file_error(errno.EFBIG, "File too large"),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_survives_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, StockadeError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_every_public_error_is_covered():
    public = (getattr(stockade, name) for name in stockade.__all__)
    assert {each for each in public if isinstance(each, type) and issubclass(each, Exception)} <= set(map(type, ERRORS))


@pytest.mark.parametrize(
    ("number", "builtin"),
    [
        (errno.ENOENT, FileNotFoundError),
        (errno.EEXIST, FileExistsError),
        (errno.EISDIR, IsADirectoryError),
        (errno.ENOTDIR, NotADirectoryError),
        (errno.EACCES, PermissionError),
        (errno.EROFS, PermissionError),
        (errno.ENOSPC, OSError),
    ],
)
def test_a_file_error_is_also_the_fitting_builtin(number, builtin):
    error = file_error(number, "message", "a.txt")
    assert isinstance(error, builtin) and isinstance(error, FileError)
    assert (error.errno, error.filename) == (number, "a.txt")


def test_each_closing_reason_has_its_own_explanation():
    when = SandboxClosed(CloseReason.CLOSED).closed_at
    assert len({str(SandboxClosed(reason, closed_at=when)) for reason in CloseReason}) == len(CloseReason)
