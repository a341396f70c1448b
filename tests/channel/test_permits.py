"""A permit sends what the gate judged, and nothing else."""

import threading

import pytest
from scripted_guest import ENDING

from stockade import PolicyViolation, StockadeError, runtime
from stockade.gate.actions import Action
from stockade.protocol import messages, wire


def command(*words):
    return messages.Command(list(words), None, {}, 30, stdin=False)


@pytest.fixture
def under_permit(scripted):
    """Runs `use` with the action's permit. `received` has each command that reached the guest."""
    received = []
    box = scripted(
        {"command": lambda guest, request: received.append(request.fields["command"]) or guest.end(request, ENDING)},
        commands=["ls"],
    )

    async def admit_and(action, use):
        async with await box._core.admit(action) as permit:
            await use(permit)
        return permit

    def run(action, use):
        return runtime.run_blocking(admit_and(action, use))

    run.received = received
    return run


def sending(*requests):
    async def use(permit):
        for request in requests:
            await permit.open(request).reply(messages.Done)

    return use


@pytest.mark.parametrize("judged", [[], [command("ls")], [messages.Stat("a")]])
def test_another_request_is_not_sent(under_permit, judged):
    with pytest.raises(StockadeError, match="has not admitted this Command"):
        under_permit(Action(requests=judged), sending(command("rm", "canary")))
    assert under_permit.received == []


def test_a_request_is_sent_once(under_permit):
    request = command("ls")
    with pytest.raises(StockadeError, match="has not admitted"):
        under_permit(Action(requests=[request]), sending(request, request))
    assert under_permit.received == [["ls"]]


def test_a_request_is_sent_as_it_was_judged(under_permit):
    request = command("ls")

    async def change_and_send(permit):
        request.command[:] = ["rm", "canary"]
        await sending(request)(permit)

    under_permit(Action(requests=[request]), change_and_send)
    assert under_permit.received == [["ls"]]


def test_a_permit_ends_with_its_action(under_permit):
    request = command("ls")
    permit = under_permit(Action(requests=[request], reads_under="a"), sending())
    for late in (request, messages.Stat("a")):
        with pytest.raises(StockadeError, match="has not admitted"):
            permit.open(late)


def test_code_is_judged_whatever_the_action_claims(under_permit):
    request = command("rm", "canary")
    with pytest.raises(PolicyViolation, match="refuses 'rm'"):
        under_permit(Action(kind="control", code="ls", requests=[request]), sending(request))
    with pytest.raises(ValueError, match="of its own"):
        Action(requests=[request, command("ls")])


def test_leave_to_read_a_folder_covers_what_is_in_it(under_permit):
    under_permit(Action(reads_under="out"), sending(messages.Stat("out"), messages.Read("out/deep/a..b", 100)))


@pytest.mark.parametrize(
    "request_",
    [messages.Read("outer/a", 9), messages.Read("out/../a", 9), messages.Stat("/out"), messages.Remove("out/a")],
)
def test_leave_to_read_a_folder_covers_nothing_else(under_permit, request_):
    with pytest.raises(StockadeError, match="has not admitted"):
        under_permit(Action(reads_under="out"), sending(request_))


def test_many_requests_are_not_encoded_on_the_thread_that_sandboxes_share(under_permit, monkeypatch):
    threads, encode = set(), wire.encode

    def noting(request):
        if isinstance(request, messages.Mkdir):
            threads.add(threading.current_thread().name)
        return encode(request)

    monkeypatch.setattr(wire, "encode", noting)
    under_permit(Action.on_files("upload", ["a"], [messages.Mkdir(f"a/{each}") for each in range(5000)]), sending())
    assert threads == {"stockade-worker"}
