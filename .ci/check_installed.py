"""Run by a venv outside the checkout: the installed package must work by itself, through the API and the CLI."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import stockade

package = Path(stockade.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
# With no extra installed, every public name must still load.
assert all(getattr(stockade, name) for name in stockade.__all__)

with stockade.Sandbox() as box:
    assert sys.argv[2:] in ([], [box.info().backend])  # the one that "auto" must take
    box.files.write("n", "6")
    assert box.run_code("int(open('n').read()) * 7").text == "42"
    assert box.run_script("print(input())", stdin="42").stdout == "42\n"
    assert box.commands.run("id -un").stdout == "user\n"

command = [Path(sys.prefix, "bin/stockade"), "run", "-c", "print(6 * 7)"]
assert subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True) == "42\n"
readme = Path(sys.argv[1]).read_text()
chart, rollouts = ([sys.executable, "-c", each] for each in re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
assert subprocess.check_output(rollouts, text=True) == "6\n7\n8\n"
if importlib.util.find_spec("pandas"):
    assert subprocess.check_output(chart, text=True).startswith("3\n4 data/sales.csv")
if importlib.util.find_spec("cryptography"):
    with tempfile.TemporaryDirectory() as project:
        words = [command[0], *re.findall(r"^stockade (exec .*?) +#", readme, re.MULTILINE)[0].split()]
        env, typed = os.environ | {"GITHUB_TOKEN": "made-up-token"}, "touch new; echo $GITHUB_TOKEN"
        assert subprocess.check_output(words, cwd=project, env=env, input=typed, text=True).startswith(
            "stockade-secret"
        )
        assert not os.listdir(project)
print(f"stockade {stockade.__version__} works from {package}")
