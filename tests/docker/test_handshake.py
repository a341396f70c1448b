"""The host's side of the handshake, against a scripted first process."""

import asyncio
import json
import subprocess
import sys

import pytest

from stockade import BackendUnavailable
from stockade.backends.docker.inside import ContainerOrder, ContainerReport
from stockade.backends.shared import handshake, streams

REPORT = {
    "machine": "x86_64",
    "boot_id": "",
    "has_routes": False,
    "has_capabilities": False,
    "mounts": [{"file": [(1 << 64) - 1, 2]}],
    "writable_mount_points": ["/not-utf-8-\udcff"],
    "is_old_gvisor": False,
}


class Judged(Exception):
    pass


async def answer_with(line):
    async def judge(report):
        raise Judged(report)

    async def drop(data):
        pass

    pump, order = streams.Pump(), ContainerOrder([], [], None)
    reading = asyncio.create_task(pump.forward(drop, 1 << 20))
    await pump.deliver(line + b"\n")
    try:
        with pump.stream:
            await handshake.shake_hands(pump.stream, order, ContainerReport, judge, lambda line: "no report")
    finally:
        await asyncio.gather(reading, return_exceptions=True)
        pump.close()


async def test_a_report_keeps_large_inodes_and_paths_that_are_not_text():
    with pytest.raises(Judged) as caught:
        await answer_with(json.dumps(REPORT).encode())
    (report,) = caught.value.args
    assert (report.mounts[0].file, report.writable_mount_points) == (((1 << 64) - 1, 2), ["/not-utf-8-\udcff"])


@pytest.mark.parametrize("report", [[], {}, {**REPORT, "has_routes": 0}, {**REPORT, "mounts": [{"file": [1]}]}])
async def test_a_report_of_the_wrong_shape_is_never_judged(report):
    with pytest.raises(BackendUnavailable, match="no report"):
        await answer_with(json.dumps(report).encode())


def test_the_modules_that_define_orders_import_on_a_host_that_is_not_linux():
    names = ("docker.inside", "e2b.inside", "kubernetes.inside", "kubernetes.handover", "shared.handshake")
    code = "import sys; sys.modules['resource'] = sys.modules['stockade.linux.syscalls_unsafe'] = None"
    subprocess.run([sys.executable, "-c", code + "".join(f"; import stockade.backends.{n}" for n in names)], check=True)
