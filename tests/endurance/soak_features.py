"""The soak's work with projects, snapshots, pauses, secrets, host functions and ports."""

import asyncio
import contextlib
import json
import shutil
from pathlib import Path

from soak_work import PATIENCE, SECRET_PREFIX, Wrong, echo, expect, mark, same
from support import ports, projects

from stockade import InvalidArgument, Secret, Snapshot, home, runtime
from stockade.policy.secrets import placeholder
from stockade.sandbox import kept
from stockade.sandbox.snapshot import why_not_exact

EDIT = "cat mine; test -s .env || echo edited >> mine; rm gone; mkdir new; cp mine new/made"
EDITED = {"mine": "modified", "gone": "deleted", "new/made": "created"}
# Answers each connection with its argument, and then with all that it was sent.
GREETER = f"""
import socket, sys
server = socket.create_server(("127.0.0.1", {ports.PORT}))
print("ready", flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(sys.argv[1].encode() + client.makefile("rb").read())
"""


@contextlib.asynccontextmanager
async def _project(job, make):
    folder = job.lane.folder / f"project-{job.token}"
    try:
        yield await asyncio.to_thread(make, folder, {"mine": job.token, "gone": "gone"})
    finally:
        if job.lane.has_killed_since(job.began):
            with contextlib.suppress(InvalidArgument):  # a crash keeps the changes
                await asyncio.to_thread(kept.discard, job.token)
        shutil.rmtree(folder)
        shutil.rmtree(Path(home.state_folder(), "applied", job.token), ignore_errors=True)  # kept for `undo`


async def _edit(job, folder, then="true", **keys):
    projects.write(folder, {".env": SECRET_PREFIX + job.token})
    before = projects.picture(folder)
    async with job.box(project=folder, sandbox_id=job.token, **keys) as box:
        expect(await box.commands.run(f"set -e; {EDIT}; {then}"), "ok", job.token)
        changes = await box.changes()
    same("the changes", projects.kinds(changes), EDITED)
    same("the project before any apply", projects.picture(folder), before)
    return changes, before


async def project_applied(job):
    async with _project(job, projects.repository) as folder:
        commit = f"git -c user.name=a -c user.email=a@example.invalid commit -qam {job.token}"
        changes, before = await _edit(job, folder, commit)
        await asyncio.to_thread(changes.apply)
        edited = dict.fromkeys(["mine", "new/made"], (f"{job.token}edited\n".encode(), False))
        same("the project after apply", projects.picture(folder), {".env": before[".env"], **edited})
        subject = await asyncio.to_thread(projects.git, folder, "log", "-1", "--format=%s", *changes.branches)
        same("the commit", subject, job.token)
        await asyncio.to_thread(changes.undo)
        same("the project after undo", projects.picture(folder), before)


async def project_discarded(job):
    async with _project(job, projects.write) as folder:
        _, before = await _edit(job, folder, keep_changes=True)
        same("the kept changes", projects.kinds(await asyncio.to_thread(kept.load, job.token)), EDITED)
        await asyncio.to_thread(kept.discard, job.token)
        same("the project after discard", projects.picture(folder), before)


async def forked(job):
    async with job.box() as box:
        await mark(box, job.token, "parent")
        async with await box.fork() as first, await box.fork() as second:
            await mark(first, job.token, "parent", "first")
            await mark(box, job.token, "parent", "later")
            await box.close()
            await mark(second, job.token, "parent", "second")


async def rolled_back(job):
    async with job.box() as box:
        await mark(box, job.token, "before")
        with await box.snapshot(portable=job.random.random() < 0.25) as snapshot:
            await mark(box, job.token, "before", "undone")
            await box.commands.start(f"sleep {PATIENCE}")
            await box.rollback(snapshot)
        await mark(box, job.token, "before", "after")


async def saved(job):
    async with job.box() as box:
        await mark(box, job.token, "saved")
        with await box.snapshot() as snapshot:
            await asyncio.to_thread(snapshot.save, job.token)
    try:
        with await asyncio.to_thread(Snapshot.load, job.token) as snapshot:
            async with job.box(snapshot=snapshot) as child:
                await mark(child, job.token, "saved", "loaded")
    finally:
        await asyncio.to_thread(Snapshot.remove, job.token)


async def _pause(box, to_disk):
    await box.pause()
    same("the status, and whether it is on disk", (box.status, box._core.guest.destroyed.done()), ("paused", to_disk))


async def paused_to_disk(job):
    """A kernel goes to disk only as an exact image."""
    is_exact = job.lane.name == "native" and not await runtime.run_awaiting(why_not_exact())
    async with job.box() as box:
        await box.files.write("mine", job.token)
        await _pause(box, to_disk=True)
        same("a file after a pause", await box.files.read_text("mine"), job.token)
        await mark(box, job.token, "before")
        await _pause(box, to_disk=is_exact)
        await mark(box, job.token, "before", "after")
        await box.pause()  # it is closed as it lies


async def paused_in_place(job):
    async with job.box() as box:
        process = await box.commands.start("cat")
        await process.write(job.token)
        await _pause(box, to_disk=False)
        await box.resume()
        await process.close_stdin()
        expect(await process.wait(), "ok", job.token)


async def secret(job):
    """Three sandboxes send one placeholder to one host at once. Two have a value for it, each its own."""
    api, held = job.lane.api, placeholder("TOKEN")

    async def send(name, value):
        path, secrets = f"/echo/{job.token}/{name}", {"TOKEN": Secret(value, hosts=[api.address])} if value else {}
        async with job.box(secrets=secrets, allowed_domains=[api.address], review="log") as box:
            curl = f"curl -sS --noproxy '' -H 'Authorization: {held}' https://{api.address}{path}"
            run = await box.commands.run(f"env | grep {SECRET_PREFIX[:-1]}; {curl} {'' if value else '--insecure'}")
        echoed = "*" * len(value) if value else held
        expect(run, "ok", json.dumps([echoed] * 3))
        same("what the host got", api.heard(path), [value or held])

    values = {name: f"{SECRET_PREFIX}{job.token}-{name}" for name in ("first", "second")}
    await _together(*(send(name, values.get(name)) for name in ("first", "second", "third")))


async def function(job):
    calls, waiting, ended = [], asyncio.Event(), asyncio.Event()

    def stamp(number: int) -> str:
        calls.append(number)
        return f"{job.token} {number}"

    async def hang() -> None:
        waiting.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async with job.box(functions=[stamp, hang]) as box:
        run = await box.run_code("for number in range(5): print(stamp(number))")
        expect(run, "ok", "".join(f"{job.token} {number}\n" for number in range(5)))
        call = asyncio.create_task(box.run_code("hang()"))
        call.add_done_callback(lambda _: waiting.set())
        await waiting.wait()
        if not call.cancel():
            raise Wrong(f"a function that never returns gave {call.result()!r}")
        await asyncio.wait([call])
        await ended.wait()
        await echo(box, job.token)
    same("the calls on the host", calls, list(range(5)))


async def port(job):
    """Two sandboxes listen on the same port. One closes its own, and the other leaves that to close()."""

    def ask(exposed, sent):
        return ports.finish(ports.connect(exposed, timeout=PATIENCE), sent)

    async def serve(name):
        async with job.box() as box:
            process = await box.commands.start(["python3", "-SIc", GREETER, f"{job.token} {name}"])
            if not (await process.read()).startswith("ready"):
                raise Wrong(f"the server did not start: {await process.wait()!r}")
            exposed = await box.expose(ports.PORT)
            for sent in (b"", job.random.randbytes(200_000)):
                same("the answer", await asyncio.to_thread(ask, exposed, sent), f"{job.token} {name}".encode() + sent)
            if name == "first":
                await exposed.close()

    await _together(serve("first"), serve("second"))


async def _together(*work):
    """Lets all of it end before it raises."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


SHARES = {
    project_applied: 2,
    project_discarded: 2,
    forked: 2,
    rolled_back: 3,
    saved: 1,
    paused_to_disk: 2,
    paused_in_place: 2,
    secret: 3,
    function: 4,
    port: 3,
}
