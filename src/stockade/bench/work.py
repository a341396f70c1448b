"""The code that is timed, and the check that it really ran."""

from dataclasses import dataclass

from stockade import Sandbox, runtime
from stockade.sandbox.pool import Pool


class WrongOutput(Exception):
    """The work did not give what it should, so its figure would mean nothing."""


@dataclass(frozen=True)
class Program:
    code: str
    prints: str

    def run_in(self, box: Sandbox) -> None:
        execution = box.run_code(self.code)
        if execution.error or execution.stdout != self.prints:
            raise self.wrong("the sandbox", str(execution))

    def wrong(self, runner: str, output: str) -> WrongOutput:
        return WrongOutput(f"`{self.code}` should print {self.prints!r}, but {runner} gave {output[-500:]!r}.")


PRINT_ONE = Program("print(1)", "1\n")
PANDAS_SUM = Program("import pandas as pd; print(pd.DataFrame({'a': [1, 2, 3]})['a'].sum())", "6\n")


def settle() -> None:
    """Waits until the spares are refilled and every closed sandbox is gone."""

    async def on_the_runtime() -> None:
        await runtime.current().local(Pool).settle()

    runtime.run_blocking(on_the_runtime())
