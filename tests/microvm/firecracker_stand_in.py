"""A strict stand-in for Firecracker and its jailer, which boots what it is told to under QEMU.

It refuses any request that the published API would refuse, and any that Stockade has no business making. The
guest's vsock ports are played by serial ports, so the guest's own vsock code is the one part that does not run.
It is copied beside a settings.json, and uses the standard library alone.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

HERE = Path(sys.argv[0]).parent
# In the order required: the fields that must be there, and those that may be.
SCHEMAS = {
    "/machine-config": ({"vcpu_count": int, "mem_size_mib": int}, {"smt": bool}),
    "/boot-source": ({"kernel_image_path": str}, {"boot_args": str, "initrd_path": str}),
    "/drives/root": ({"drive_id": str, "is_root_device": bool, "path_on_host": str, "is_read_only": bool}, {}),
    "/vsock": ({"guest_cid": int, "uds_path": str}, {}),
    "/actions": ({"action_type": str}, {}),
}
PORTS = {5001: 1, 5002: 2}


class Fault(Exception):
    pass


def need(condition, fault):
    if not condition:
        raise Fault(fault)


def record(**entry):
    with open(HERE / "log", "a") as log:
        print(json.dumps(entry), file=log)


def check(method, target, body, accepted):
    expected = [*SCHEMAS, None][len(accepted)]
    need((method, target) == ("PUT", expected), f"expected PUT {expected}")
    required, optional = SCHEMAS[target]
    need(required.keys() <= body.keys(), "a required field is missing")
    for name, value in body.items():
        need(type(value) is (required | optional).get(name), f"{name} is unknown or has the wrong type")
    for name in body.keys() & {"kernel_image_path", "initrd_path", "path_on_host"}:
        need(os.path.isfile(body[name]) and os.access(body[name], os.R_OK), f"cannot read {name}")
        need(not os.path.isabs(body[name]), f"{name} would not be found in a jail")
    if target == "/machine-config":
        need(1 <= body["vcpu_count"] <= 32 and body["mem_size_mib"] > 0, "bad size")
    elif target == "/boot-source":
        with open(body["kernel_image_path"], "rb") as kernel:
            need(kernel.read(4) == b"\x7fELF", "the kernel is not an ELF file")
        need(len(body.get("boot_args", "")) < 2048, "the command line is too long")
    elif target == "/drives/root":
        need(body["drive_id"] == "root", "the id differs from the path's")
        need(body["is_read_only"], "the disk is writable")
    elif target == "/vsock":
        need(body["guest_cid"] >= 3 and not os.path.exists(body["uds_path"]), "bad vsock")
    else:
        need(body["action_type"] == "InstanceStart", "unknown action")


def listen(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener


def configure(api, settings):
    accepted = {}
    while len(accepted) < len(SCHEMAS):
        with api.accept()[0] as client, client.makefile("rb") as incoming:
            while len(accepted) < len(SCHEMAS) and (line := incoming.readline()):
                method, target, version = line.decode().split()
                headers = dict(each.decode().lower().strip().split(": ") for each in iter(incoming.readline, b"\r\n"))
                body = json.loads(incoming.read(int(headers["content-length"])))
                record(target=target, body=body)
                try:
                    need((version, headers["content-type"]) == ("HTTP/1.1", "application/json"), "bad request")
                    need(target != settings.get("refuse"), "made-up fault")
                    check(method, target, body, accepted)
                except Fault as fault:
                    text = json.dumps({"fault_message": str(fault)}).encode()
                    client.sendall(b"HTTP/1.1 400 \r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))
                    continue
                if target == settings.get("die_at"):
                    print("made-up crash", file=sys.stderr, flush=True)  # before the socket closes, as a panic would
                    sys.exit(1)
                accepted[target] = body
                if target == "/vsock":
                    vsock = listen(body["uds_path"])
                client.sendall(b"HTTP/1.1 204 \r\nServer: Firecracker API\r\nConnection: keep-alive\r\n\r\n")
    return accepted, vsock


def boot(accepted, settings):
    machine, source, drive = (accepted[target] for target in list(SCHEMAS)[:3])
    arguments = source["boot_args"].replace("STOCKADE_LINES=vsock", "STOCKADE_LINES=serial")
    command = [
        *("setpriv", "--pdeathsig", "KILL", settings["qemu"], "-M", "microvm,rtc=on", "-accel", "tcg", "-cpu", "max"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-m", str(machine["mem_size_mib"]), "-smp", str(machine["vcpu_count"])),
        *("-kernel", source["kernel_image_path"], "-initrd", source["initrd_path"]),
        *("-append", f"{arguments} reboot=t {settings['emulation']}"),
        *("-drive", f"id=root,if=none,format=raw,readonly=on,file.locking=off,file={drive['path_on_host']}"),
        *("-device", "virtio-blk-device,drive=root", "-device", "virtio-serial-device"),
    ]
    pairs = {port: socket.socketpair() for port in PORTS}
    for port, (_, far) in pairs.items():
        command += ["-chardev", f"socket,id=p{port},fd={far.fileno()}"]
        command += ["-device", f"virtserialport,chardev=p{port},nr={PORTS[port]}"]
    vm = subprocess.Popen(command, pass_fds=[far.fileno() for _, far in pairs.values()])
    return vm, {port: near for port, (near, _) in pairs.items()}


def serve_vsock(vsock, ports):
    while True:
        client, line = vsock.accept()[0], b""
        while not line.endswith(b"\n") and (more := client.recv(1)):
            line += more
        asked = re.fullmatch(rb"CONNECT (\d+)\n", line)
        try:
            # The guest writes as soon as it has a port open, which stands for listening.
            ports[int(asked[1])].recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except (BlockingIOError, KeyError, TypeError):
            client.close()
            continue
        guest = ports.pop(int(asked[1]))
        client.sendall(b"OK 1073741824\n")
        for ends in ((client, guest), (guest, client)):
            threading.Thread(target=pump, args=ends, daemon=True).start()


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)


def firecracker():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--api-sock", required=True)
    parser.add_argument("--id")
    settings = json.loads((HERE / "settings.json").read_text())
    record(program="firecracker", uid=os.getuid())
    accepted, vsock = configure(listen(parser.parse_args().api_sock), settings)
    vm, ports = boot(accepted, settings)
    threading.Thread(target=serve_vsock, args=(vsock, ports), daemon=True).start()
    vm.wait()


def jailer():
    """It enters the jail's folder where the real one makes that the root."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--id", "--exec-file", "--uid", "--gid", "--chroot-base-dir"):
        parser.add_argument(name, required=True)
    parser.add_argument("forwarded", nargs="*")
    given = parser.parse_args()
    need(os.getuid() == 0, "the jailer needs root")
    need(re.fullmatch(r"[A-Za-z0-9-]{1,64}", given.id), "bad id")
    need("firecracker" in Path(given.exec_file).name, "bad exec-file")
    record(program="jailer", uid=os.getuid())
    os.chdir(Path(given.chroot_base_dir, Path(given.exec_file).name, given.id, "root"))
    os.chown(".", int(given.uid), int(given.gid))
    os.setgroups([])
    os.setgid(int(given.gid))
    os.setuid(int(given.uid))
    os.execv(given.exec_file, [given.exec_file, "--id", given.id, *given.forwarded])


if __name__ == "__main__":
    jailer() if Path(sys.argv[0]).name == "jailer" else firecracker()
