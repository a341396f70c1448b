"""`stockade console`."""

from typing import Annotated

import typer

from stockade.cli.exits import reporting_failures
from stockade.errors import require_extra


def console(
    port: Annotated[int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes any free one.")] = 8901,
) -> None:
    """Show the audit log and kept changes in a browser, on loopback and behind a sign-in. It changes nothing."""
    with reporting_failures():
        for module in ("fastapi", "uvicorn", "cryptography"):
            require_extra(module, "server")
        from stockade.server.console import alone

        alone.serve(port, lambda line: print(line, flush=True))
