"""Run by a venv outside the checkout: the installed package must work by itself, through the API and the CLI."""

import subprocess
import sys
from pathlib import Path

import stockade

package = Path(stockade.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

with stockade.Sandbox() as box:
    box.files.write("n", "6")
    assert box.run_code("int(open('n').read()) * 7").text == "42"
    assert box.run_script("print(input())", stdin="42").stdout == "42\n"
    assert box.commands.run("id -un").stdout == "user\n"

command = [Path(sys.prefix, "bin/stockade"), "run", "-c", "print(6 * 7)"]
assert subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True) == "42\n"
print(f"stockade {stockade.__version__} works from {package}")
