import asyncio
import dataclasses
import json
import os
import secrets
import subprocess
import sys

import pytest
from engine_stand_ins import containers_of, record_of
from support.host import bystander, eventually, running_client

from stockade import AsyncSandbox, Mount
from stockade.backends import images
from stockade.backends.shared import owners

COMMANDS = """
import typer
from stockade.cli.containers import prune, ps
app = typer.Typer()
app.command()(ps)
app.command()(prune)
app()
"""


def command(host, *words):
    arguments = [sys.executable, "-c", COMMANDS, *words, "--host", host]
    return subprocess.run(arguments, capture_output=True, text=True, check=False)


def test_closing_removes_the_container(box, client):
    container = record_of(client, box)["Id"]
    box.close()
    assert container not in containers_of(client, os.getpid())


def test_a_killed_owners_container_is_removed(backend, client):
    code = "box = Sandbox(backend=sys.argv[1]); box.commands.start('sleep 100'); print(flush=True); sys.stdin.read()"
    with running_client(code, dataclasses.replace(backend, spares=0)) as owner:
        owner.stdout.readline()
        assert len(containers_of(client, owner.pid)) == 1
    assert eventually(lambda: not containers_of(client, owner.pid))


async def test_a_cancelled_start_leaves_nothing(backend, client):
    def own():
        records = client.containers(all=True, filters={"label": f"{owners.PID}={os.getpid()}"})
        return [each for each in records if any(mount["Destination"] == "/mnt/mark" for mount in each["Mounts"])]

    box = AsyncSandbox(backend=backend, mounts=[Mount(os.path.dirname(os.__file__) + "/json", "/mnt/mark")])
    starting = asyncio.ensure_future(box.run_code("import time; time.sleep(20)"))
    assert await asyncio.to_thread(eventually, own)
    starting.cancel()
    await asyncio.wait([starting])
    await box.close()
    assert await asyncio.to_thread(eventually, lambda: not own())


def test_prune_takes_only_what_a_dead_owner_left(backend, box, client):
    with bystander() as dead:
        dead.kill()
    labelled = {
        "gone": {**owners.labels(), owners.PID: str(dead.pid)},
        "reused": {**owners.labels(), owners.STARTED: "1"},
        "alive": owners.labels(),
        "far": {**owners.labels(), owners.PID: str(dead.pid), owners.PLACE: "elsewhere"},
        "foreign": {},
    }
    mark, image = secrets.token_hex(4), images.in_engine(client, None, None)

    def left():
        names = (each["Names"][0] for each in client.containers(all=True))
        return {name.partition(f"{mark}-")[2] for name in names if mark in name}

    try:
        for name, labels in labelled.items():
            client.create_container(image, ["python"], name=f"{mark}-{name}", labels=labels)
        listed = [each for each in json.loads(command(backend.host, "ps", "--json").stdout) if mark in each["name"]]
        states = {each["name"].removeprefix(f"{mark}-"): each["owner_is"] for each in listed}
        assert states == {"gone": "gone", "reused": "gone", "alive": "alive", "far": "unknown"}
        assert f"{os.getpid()}@" in command(backend.host, "ps").stdout
        assert f"Would remove {mark}-gone" in command(backend.host, "prune", "--dry-run").stdout
        assert left() == set(labelled)
        assert f"Removed {mark}-gone" in command(backend.host, "prune").stdout
        assert left() == {"alive", "far", "foreign"}
        assert box.run_code("1").text == "1"
    finally:
        for name in left():
            client.remove_container(f"{mark}-{name}")


@pytest.mark.parametrize(
    ("state", "age", "is_leftover"),
    [("running", 1e6, False), ("created", 5, False), ("created", 1e3, True), ("exited", 5, True)],
)
def test_an_unseen_owner_loses_only_what_it_cannot_use(state, age, is_leftover):
    assert owners.Listed("name", state, age, "1@far", "unknown").is_leftover == is_leftover


def test_a_missing_engine_is_one_line(machine):
    done = command(f"unix://{machine}/missing", "ps")
    assert (done.returncode, done.stderr.count("\n"), f"{machine}/missing" in done.stderr) == (125, 1, True)
