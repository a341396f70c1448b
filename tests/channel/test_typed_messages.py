"""Each message is defined once, and both sides read it back as it was written."""

import os
import subprocess
import sys

import pytest

from stockade.jail import orders
from stockade.linux import descriptors
from stockade.protocol import bundle, channel, messages, wire

RAISED = messages.Raised("KeyError", "'销'", "")


@pytest.mark.parametrize(
    "request_",
    [
        messages.Cell("print('\udc80')", 3, {"op": "remove"}, 1.5),
        messages.Command(["ls", "-l"], None, {}, None, True, [80, 24]),
        messages.Write("a", attributes={"user.a": "b"}),
        messages.Remove("a"),
        messages.Mkdir("a"),
        messages.Measure(),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_guest_reads_a_request_as_the_host_wrote_it(request_):
    read = wire.Reader(messages.Request).decode(wire.encode(request_))
    assert (type(read), read) == (type(request_), request_)


@pytest.mark.parametrize(
    ("shape", "reply"),
    [
        (messages.Ending, messages.Ending(0.5, "timeout", [("a", "created", False)], True, status=-9, error=RAISED)),
        (messages.Change, messages.Change("write", "a", messages.Entry("a", 0o100644, 1, 2.0, attributes={"b": "c"}))),
        (messages.Event, messages.Started(7)),
        (messages.Event, messages.Denied("modules", "os", "no")),
    ],
)
def test_the_host_reads_a_reply_as_the_guest_wrote_it(shape, reply):
    assert repr(channel.parse(wire.encode(reply), shape)) == repr(reply)


@pytest.mark.parametrize(
    "payload", [b"[]", b"{}", b'{"op":"fork"}', b'{"op":"remove"}', b'{"op":"remove","path":"a","b":1}']
)
def test_a_message_of_the_wrong_shape_is_refused(payload):
    with pytest.raises(wire.WireError):
        wire.Reader(messages.Request).decode(payload)


def test_each_descriptor_arrives_in_its_own_field(tmp_path):
    names = ["line", "cgroup-1", "cgroup-2", "ruleset"]
    line, *cgroups, ruleset = given = [wire.Descriptor(os.open(tmp_path / name, os.O_CREAT)) for name in names]
    limits = orders.Limits(4, 100, None, [1])
    ours, theirs = descriptors.message_pair()
    with ours, theirs:
        descriptors.send_message(ours, orders.Registration(line, cgroups, [ruleset], limits))
        got = descriptors.receive_message(theirs, wire.Reader(orders.Registration))
    received = [got.line, *got.cgroups, *got.rulesets]
    assert [os.readlink(f"/proc/self/fd/{each}") for each in received] == [str(tmp_path / name) for name in names]
    assert (len(got.cgroups), got.limits.processes) == (2, 4)
    descriptors.close_all([*given, *received])


@pytest.mark.parametrize(("modules", "first"), [(bundle.JAIL, "anchor"), (bundle.STANDALONE, "standalone")])
def test_a_bundle_needs_only_the_standard_library(modules, first):
    program = bundle.BOOTSTRAP.replace('fromlist=["main"]).main', 'fromlist=["main"]) and print')
    carried = descriptors.in_memory(bundle.pack(modules))
    command = [sys.executable, "-I", "-S", "-c", program, str(carried), f"stockade.jail.{first}"]
    done = subprocess.run(command, pass_fds=[carried], capture_output=True, text=True, check=False)
    os.close(carried)
    assert (done.stdout, done.stderr) == ("\n", "")


def test_a_bundle_names_no_path_of_the_hosts():
    assert os.fsencode(os.path.dirname(os.path.dirname(bundle.__file__))) not in bundle.pack(bundle.JAIL)


def test_a_descriptor_that_is_not_optional_cannot_be_left_empty():
    with pytest.raises(wire.WireError):
        wire.Reader(orders.Fetched).decode(b'{"op":"fetched","tree":null}', [3])
