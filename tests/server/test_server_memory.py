"""What a key, or a stranger, can make the server hold."""

import contextlib
import json
import resource
import socket
from urllib.parse import urlsplit

import pytest
from support.host import TIMEOUT, eventually

from stockade.server.bodies import check_json
from stockade.server.problems import Problem


def test_json_of_very_many_values_is_refused_before_it_is_parsed(sandbox, direct, framed):
    client, many = direct(sandbox), [[]] * 20_000
    answers = [
        client.post("/execute", json={"code": "1", "unused": many}),
        client.post("/process.Process/Start", **framed({"process": {"cmd": "true", "args": many}})),
    ]
    assert [(each.status_code, "over 10,000 values" in each.text) for each in answers] == [(413, True)] * 2
    wide = json.dumps({"code": '"', "unused": many}).encode("utf-16")
    assert "UTF-8" in client.post("/execute", content=wide, headers={"Content-Type": "application/json"}).text


def test_what_is_inside_a_json_string_is_not_counted():
    check_json(json.dumps({"code": '\\", [{' * 50_000, "names": {f"n{n}": "" for n in range(9000)}}).encode())
    check_json(b'"' + b'\\"' * 500_000)
    for text in (json.dumps(["\\", *[0] * 20_000]).encode(), b'""' * 50_000):
        with pytest.raises(Problem, match="values"):
            check_json(text)


def test_replies_that_a_client_does_not_read_count_against_its_key(sandbox, direct, framed):
    def status():
        return stalled.enter_context(client.stream("POST", "/process.Process/List")).status_code

    client = direct(sandbox)
    padding = dict.fromkeys("ABCDE", "\1" * 96_000)  # six bytes each in JSON, so the list below is 43 MB
    start = framed({"process": {"cmd": "sleep", "args": ["100"], "envs": padding}})
    for _ in range(15):
        with client.stream("POST", "/process.Process/Start", **start) as started:
            assert b'"start"' in next(started.iter_bytes())
    with contextlib.ExitStack() as stalled:
        assert [status() for _ in range(7)] == [200] * 6 + [429]
    assert eventually(lambda: len(client.post("/process.Process/List").json().get("processes", ())) == 15)


def test_a_flood_of_connections_loses_its_oldest_and_cuts_no_keys_work(served, sandbox):
    def stranger():
        line = flood.enter_context(socket.create_connection((address.hostname, address.port), TIMEOUT))
        line.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        reply = b""
        while not reply.endswith(b"}"):
            reply += line.recv(1000) or pytest.fail("The server hung up.")
        return line

    address, (soft, hard) = urlsplit(served.url), resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < 5000:
        pytest.skip("needs 5,000 open files")
    command = sandbox.commands.run("cat", background=True, stdin=True)
    with contextlib.ExitStack() as flood:
        flood.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 5000), hard))
        oldest = stranger()
        for _ in range(4400):
            flood.enter_context(socket.create_connection((address.hostname, address.port), TIMEOUT))
        stranger()
        with contextlib.suppress(ConnectionResetError):
            assert oldest.recv(1) == b""
    command.send_stdin("still here")
    command.close_stdin()
    assert command.wait().stdout == "still here"


def test_what_outlasts_a_request_is_small(api, sandbox, direct, framed):
    padded = framed({"process": {"cmd": "true", "cwd": "a/../" * 1000}})
    assert "process.cwd" in direct(sandbox).post("/process.Process/Start", **padded).json()["message"]
    overwritten = {"templateID": "base", "metadata": {"template": "x" * 20_000}}
    assert "metadata is over its limit" in api.post("/sandboxes", json=overwritten).text
    shell = sandbox.commands.run("bash", background=True, stdin=True)
    with pytest.raises(Exception, match="A line sent to an interpreter is over"):
        shell.send_stdin("#" * 600_000)
    shell.send_stdin("\necho on\n")
    shell.close_stdin()
    assert shell.wait().stdout == "on\n"
