"""The tests accept a host without cgroups, so this first checks that a systemd scope gives them, and goes promptly."""

import subprocess
import sys
import time
from pathlib import Path

CLIENT = """
import stockade
box = stockade.Sandbox(backend="native", strict_limits=True)
print(box.info().limits["memory"], box.info().limits["cpus"], box.run_code("6 * 7").text, sep=", ", flush=True)
input()
"""


def scopes():
    return {folder.parent for folder in Path("/sys/fs/cgroup").rglob("stockade-*")}


for ending in ("exit", "kill"):
    with subprocess.Popen([sys.executable, "-c", CLIENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert (said := client.stdout.readline()) == b"cgroup v2, cgroup v2, 42\n", said
        (scope,) = scopes()
        assert scope.suffix == ".scope", scope
        start = time.monotonic()
        if ending == "kill":
            client.kill()
        client.communicate(b"\n")
    while scope.exists():
        assert time.monotonic() - start < 5, f"{scope} outlived its owner's {ending}"
        time.sleep(0.02)
    seconds = time.monotonic() - start
    assert seconds < 5, f"the {ending} took {seconds:.1f} s"
    print(f"{scope} was gone {seconds:.2f} s after its owner's {ending} began")
