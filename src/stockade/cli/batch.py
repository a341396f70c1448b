"""`stockade batch`."""

from typing import Annotated, Final

import typer

from stockade.cli import exits
from stockade.cli.flags import flag, with_options
from stockade.cli.options import LaunchOptions


@with_options(LaunchOptions)
def batch(
    options: LaunchOptions,
    source: Annotated[str, typer.Argument(metavar="IN.jsonl", help="The jobs, or - for stdin.")],
    output: Annotated[str, flag("--output", "OUT.jsonl", "Write the results here instead of to stdout.")] = "-",
    resume: Annotated[
        bool, flag("--resume", None, "Run only the jobs that --output lacks, or has as unavailable.")
    ] = False,
    overwrite: Annotated[bool, flag("--overwrite", None, "Start --output afresh.")] = False,
    concurrency: Annotated[int | None, flag("--concurrency", "NUMBER", "Jobs at once (one for each core).")] = None,
) -> None:
    """Run many Python scripts, each in a new sandbox.

    Each line of IN.jsonl is a job: {"id": "a", "code": "print(1)"}, and optionally stdin, args, files and timeout.
    Each job gets one line of results, in the order in which they finish. The outcomes "refused" and "unavailable"
    mean that the code was not judged.

    The exit status is 0 whatever the jobs' code did, 125 if some job was unavailable, or else 2 if some line was bad.
    """
    with exits.reporting_failures() as printer:
        from stockade.cli.batching import run_batch

        if resume and overwrite:
            raise exits.UsageError("--resume keeps the results and --overwrite discards them. Pass only one.")
        if_not_empty: Final = "resume" if resume else "overwrite" if overwrite else "refuse"
        status = run_batch(source, output, if_not_empty, concurrency, options, printer)
    raise typer.Exit(status)
