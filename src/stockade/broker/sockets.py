"""A loopback network of the guest's own, on a host whose network it shares.

We make each socket, and keep a copy until it is connected, so the guest never binds or connects one itself. Its TCP
ports exist only in our tables. A connection between two of them is a real one, made through a port of ours; and a
listener is a connection too, on which we send a byte for each client that waits. All are really IPv4.
"""

import collections
import contextlib
import errno
import functools
import hashlib
import itertools
import os
import resource
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from stockade.broker.calls import ANSWERED, AT_FDCWD, GO_ON, Call, Handler, as_int, failure
from stockade.broker.family import Family
from stockade.broker.files import FileCalls
from stockade.broker.folders import path_to
from stockade.linux.reactor import Reactor

_ANY, _LOOPBACK = bytes(4), socket.inet_aton("127.0.0.1")
_ANY_SIX, _LOOPBACK_SIX, _FOUR_IN_SIX = bytes(16), bytes(15) + b"\1", bytes(10) + b"\xff\xff"
_SIZES: dict[int, int] = {socket.AF_INET: 16, socket.AF_INET6: 24}  # of an address, at the least
_FREE_PORTS = range(32768, 61000)
_MOST_WAITING = 1024
_MOST_KEPT = 3000  # sockets that are unconnected, listening or not yet accepted
_KIND = 0xF
_PATIENCE = 0.05  # seconds between two looks at the calls that wait


class _Address(NamedTuple):
    host: bytes
    port: int

    def packed(self, family: int) -> bytes:
        if family == socket.AF_INET:
            return struct.pack("H", family) + struct.pack("!H4s8x", self.port, self.host)
        return struct.pack("H", family) + struct.pack("!H4x16s4x", self.port, (_FOUR_IN_SIX + self.host)[-16:])

    def on_any_host(self) -> "_Address":
        return self._replace(host=bytes(len(self.host)))


class _Port:
    """One that is listened on."""

    def __init__(self, inode: int, theirs: socket.socket, bell: socket.socket) -> None:
        self.inode, self.theirs, self.bell = inode, theirs, bell
        self.clients: collections.deque[tuple[socket.socket, _Address, _Address]] = collections.deque()
        self.last_seen_at = ""  # among the guest's descriptors


class SocketCalls:
    def __init__(self, reactor: Reactor, family: Family, files: FileCalls, private: str) -> None:
        """Abstract names become files in the folder `private`."""
        self._reactor, self._family, self._files = reactor, family, files
        self._private = os.open(private, os.O_PATH)  # its path may be too long for an address
        self._held: dict[int, socket.socket] = {}  # this and the next four are by inode
        self._families: dict[int, int] = {}  # as the guest asked
        self._bound: dict[int, _Address] = {}
        self._names: dict[int, bytes] = {}
        self._peers: dict[int, bytes] = {}
        self._ports: dict[_Address, _Port] = {}
        self._waiting: list[tuple[Call, Callable[[], int]]] = []
        self._free_ports = itertools.cycle(_FREE_PORTS).__next__
        self._tidy_at = 256
        # A listener takes two descriptors, and the watchdogs need some too.
        self._most_kept = min(_MOST_KEPT, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)

    def handlers(self) -> dict[str, Handler]:
        return {
            "socket": self._socket,
            "socketpair": self._pair,
            "bind": self._bind,
            "listen": self._listen,
            "connect": self._connect,
            "accept": lambda call, descriptor, address, size, *_: self._accept(call, descriptor, address, size, 0),
            "accept4": self._accept,
            "getsockname": functools.partial(self._name, self._names),
            "getpeername": functools.partial(self._name, self._peers),
        }

    def _socket(self, call: Call, family: int, kind: int, protocol: int, *_: int) -> int:
        if len(self._families) > self._tidy_at or self._is_full():
            self._tidy()
            if self._is_full():
                raise failure(errno.ENOBUFS)
        wanted = as_int(family), kind & _KIND, as_int(protocol)
        if wanted[0] == socket.AF_UNIX:
            made = socket.socket(socket.AF_UNIX, _with_no_addresses(kind))
        elif wanted[0] in _SIZES and wanted[1:] in ((socket.SOCK_STREAM, 0), (socket.SOCK_STREAM, socket.IPPROTO_TCP)):
            made = socket.socket()
        elif wanted[::2] == (socket.AF_NETLINK, socket.NETLINK_ROUTE):
            made = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
        else:
            raise failure(errno.EPROTONOSUPPORT if wanted[0] in _SIZES else errno.EAFNOSUPPORT)
        os.set_blocking(made.fileno(), not kind & socket.SOCK_NONBLOCK)
        inode = os.fstat(made.fileno()).st_ino
        self._held[inode], self._families[inode] = made, wanted[0]
        return call.give(os.dup(made.fileno()), kind & socket.SOCK_CLOEXEC)

    def _pair(self, call: Call, _: int, kind: int, __: int, address: int, *___: int) -> int:
        first, second = socket.socketpair(socket.AF_UNIX, _with_no_addresses(kind) | kind & socket.SOCK_NONBLOCK)
        with first, second:
            numbers = [call.add(each.fileno(), kind & socket.SOCK_CLOEXEC) for each in (first, second)]
        call.write(address, struct.pack("2i", *numbers))
        return 0

    def _bind(self, call: Call, descriptor: int, address: int, size: int, *_: int) -> int:
        inode, held = self._unconnected(call, descriptor, errno.EINVAL)
        given = _read_address(call, address, size, self._families[inode])
        if held.family == socket.AF_NETLINK:
            held.bind((0, 0))  # in no group, so that it hears nothing unasked
        elif held.family == socket.AF_INET:
            self._give_name(inode, self._free(_as_address(given, errno.EADDRNOTAVAIL)))
        elif path := _path_in(given):
            # By the name that it gave. If that has come to lead elsewhere, our own Landlock rules refuse it.
            with self._files.own(call, AT_FDCWD, os.path.dirname(path)), contextlib.chdir(call.link(AT_FDCWD)):
                held.bind(path)
        else:
            given += (b"\0" + os.urandom(8).hex().encode()) * (len(given) == 2)  # it leaves the name to us
            held.bind(self._vacated(given))
            self._names[inode] = given
        return 0

    def _listen(self, call: Call, descriptor: int, backlog: int, *_: int) -> int:
        inode = self._inode(call, descriptor)
        if inode not in self._held:
            return 0  # it listens already
        if (held := self._held[inode]).family != socket.AF_INET:
            if isinstance(held.getsockname(), bytes):  # SO_PASSCRED gave it one of the host's abstract names
                raise failure(errno.EINVAL)
            held.listen(as_int(backlog))
            self._held.pop(inode).close()
            return 0
        address = self._free(
            self._bound.get(inode, _Address(_ANY if self._families[inode] == socket.AF_INET else _ANY_SIX, 0))
        )
        port = self._ports[address] = _Port(inode, held, self._join(held))
        port.last_seen_at = call.link(descriptor)
        self._reactor.on_readable(port.bell.fileno(), lambda: self._close(address))  # it was shut down
        self._give_name(inode, address)
        del self._held[inode]
        return 0

    def _connect(self, call: Call, descriptor: int, address: int, size: int, *_: int) -> int:
        inode, held = self._unconnected(call, descriptor, errno.EISCONN)
        given = _read_address(call, address, size, self._families[inode])
        if held.family == socket.AF_UNIX:
            return self._patiently(call, held, lambda: self._connect_to_file(call, inode, held, given))
        if held.family != socket.AF_INET:
            raise failure(errno.EPERM)
        target, family = _as_address(given, errno.ENETUNREACH), self._families[inode]
        own = _LOOPBACK if len(target.host) == 4 else _LOOPBACK_SIX
        target = target if any(target.host) else target._replace(host=own)
        port = next(
            filter(None, map(self._open_port, (target, target.on_any_host(), target._replace(host=_ANY_SIX)))), None
        )
        if not port or len(port.clients) >= _MOST_WAITING:
            raise failure(errno.ECONNREFUSED)
        source = _Address(own, self._bound.get(inode, (0, 0))[1] or self._free_ports())
        port.clients.append((self._join(held), target, source))
        self._names[inode], self._peers[inode] = source.packed(family), target.packed(family)
        self._held.pop(inode).close()
        with contextlib.suppress(OSError):
            port.bell.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._try_again()
        return 0

    def _connect_to_file(self, call: Call, inode: int, held: socket.socket, given: bytes) -> int:
        if path := _path_in(given):
            with self._files.own(call, AT_FDCWD, path) as checked:
                number = _connect_at_once(held, checked)
        else:
            number = _connect_at_once(held, self._file_for(given)) and errno.ECONNREFUSED
        if number:
            raise failure(number)
        self._held.pop(inode, held).close()
        return 0

    def _accept(self, call: Call, descriptor: int, address: int, size: int, flags: int, *_: int) -> int:
        inode = self._inode(call, descriptor)
        if not (port := next((each for each in self._ports.values() if each.inode == inode), None)):
            return GO_ON  # only a Unix socket of the guest's own can really be listening

        def accept() -> int:
            if not port.clients:
                raise failure(errno.EAGAIN if port.bell.fileno() >= 0 else errno.EINVAL)
            (connection, name, peer), family = port.clients[0], self._families[inode]
            if address:
                _write_address(call, address, size, peer.packed(family))
            os.set_blocking(connection.fileno(), not flags & socket.SOCK_NONBLOCK)
            number = call.add(connection.fileno(), flags & socket.SOCK_CLOEXEC)
            accepted = os.fstat(connection.fileno()).st_ino
            self._names[accepted], self._peers[accepted] = name.packed(family), peer.packed(family)
            self._families[accepted] = family
            port.clients.popleft()[0].close()
            with contextlib.suppress(OSError):
                port.theirs.recv(1, socket.MSG_DONTWAIT)
            return number

        return self._patiently(call, port.theirs, accept)

    def _name(self, names: dict[int, bytes], call: Call, descriptor: int, address: int, size: int, *_: int) -> int:
        if (inode := self._inode(call, descriptor)) not in names:
            if inode in self._bound:
                raise failure(errno.ENOTCONN)
            return GO_ON
        _write_address(call, address, size, names[inode])
        return 0

    # Waiting.

    def _patiently(self, call: Call, held: socket.socket, attempt: Callable[[], int]) -> int:
        """While it waits for us only a fatal signal reaches it, so we look for the others."""
        may_block = os.get_blocking(held.fileno())

        def again() -> int:
            call.require_waiting()
            try:
                return attempt()
            except BlockingIOError:
                if not may_block:
                    raise
            pending, shared, blocked = (int(call.status(each), 16) for each in (b"SigPnd", b"ShdPnd", b"SigBlk"))
            if (pending | shared) & ~blocked:
                raise failure(errno.EINTR)
            self._waiting.append((call, again))
            self._reactor.after(_PATIENCE, self._try_again)
            return ANSWERED

        return again()

    def _try_again(self) -> None:
        waiting, self._waiting = self._waiting, []
        for call, attempt in waiting:
            call.settle(attempt)
        if any(port.clients for port in self._ports.values()):
            self._reactor.after(10 * _PATIENCE, self._close_abandoned)

    def _close_abandoned(self) -> None:
        """Their clients would wait for ever."""
        for address in [address for address, port in self._ports.items() if port.clients]:
            self._open_port(address)
        self._try_again()

    # Ports.

    def _free(self, wanted: _Address) -> _Address:
        while not wanted.port:
            if (number := self._free_ports()) not in (each.port for each in self._ports):
                return wanted._replace(port=number)
        for each in list(self._ports):
            if (each in (wanted, wanted.on_any_host()) or each.on_any_host() == wanted) and self._open_port(each):
                raise failure(errno.EADDRINUSE)
        return wanted

    def _open_port(self, address: _Address) -> _Port | None:
        """Our copy keeps a listener open, so we look whether the guest still has its own."""
        if port := self._ports.get(address):
            if _inode_at(port.last_seen_at) != port.inode:
                port.last_seen_at = self._open_sockets().get(port.inode, "")
            if not port.last_seen_at:
                self._close(address)
        return self._ports.get(address)

    def _close(self, address: _Address) -> None:
        port = self._ports.pop(address)
        self._reactor.on_readable(port.bell.fileno(), None)
        for each in (port.bell, port.theirs, *(client for client, _, _ in port.clients)):
            each.close()
        port.clients.clear()

    def _join(self, held: socket.socket) -> socket.socket:
        """Connects it, and gives the other end. Anyone on the host can reach our port, and is hung up on."""
        if (number := _connect_at_once(held, self._switchboard.getsockname())) not in (0, errno.EINPROGRESS):
            raise failure(number)
        while True:
            accepted, caller = self._switchboard.accept()
            if caller == held.getsockname():
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return accepted
            accepted.close()

    @functools.cached_property
    def _switchboard(self) -> socket.socket:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(1)

        def hang_up() -> None:
            with contextlib.suppress(OSError):
                listener.accept()[0].close()

        self._reactor.on_readable(listener.fileno(), hang_up)
        return listener

    # Which socket is meant.

    def _give_name(self, inode: int, address: _Address) -> None:
        self._bound[inode], self._names[inode] = address, address.packed(self._families[inode])

    def _file_for(self, abstract: bytes) -> str:
        return f"{path_to(self._private)}/{hashlib.sha256(abstract).hexdigest()[:20]}"

    def _vacated(self, abstract: bytes) -> str:
        """That name's file, which is removed if its socket was closed."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex(path := self._file_for(abstract)) == errno.ECONNREFUSED:  # not "of the wrong type"
                os.unlink(path)
        return path

    def _inode(self, call: Call, descriptor: int) -> int:
        if not (inode := _inode_at(link := call.link(descriptor))):
            raise failure(errno.ENOTSOCK if os.path.lexists(link) else errno.EBADF)
        return inode

    def _unconnected(self, call: Call, descriptor: int, otherwise: int) -> tuple[int, socket.socket]:
        if (inode := self._inode(call, descriptor)) not in self._held:
            raise failure(otherwise)
        return inode, self._held[inode]

    def _open_sockets(self) -> dict[int, str]:
        found: dict[int, str] = {}
        for pid in self._family.members():
            with contextlib.suppress(OSError):
                links = (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
                found |= {_inode_at(link): link for link in links}
        return found

    def _is_full(self) -> bool:
        return len(self._held) + sum(1 + len(port.clients) for port in self._ports.values()) >= self._most_kept

    def _tidy(self) -> None:
        """Forgets the sockets that the guest has closed."""
        kept = self._open_sockets()
        for inode in self._held.keys() - kept:
            self._held.pop(inode).close()
        for address in [address for address, port in self._ports.items() if port.inode not in kept]:
            self._close(address)
        for inode in self._names.keys() - kept:
            if self._families.get(inode) == socket.AF_UNIX:
                self._vacated(self._names[inode])
        for table in (self._families, self._bound, self._names, self._peers):
            for inode in table.keys() - kept:
                del table[inode]
        self._tidy_at = 256 + 2 * len(self._families)


def _with_no_addresses(kind: int) -> int:
    """A datagram can name any socket as its target, in memory that we could not hold still."""
    return socket.SOCK_STREAM if kind & _KIND == socket.SOCK_STREAM else socket.SOCK_SEQPACKET


def _inode_at(link: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(os.readlink(link).removeprefix("socket:[").removesuffix("]"))
    return 0


def _connect_at_once(held: socket.socket, address: str | tuple[str, int]) -> int:
    was_blocking = os.get_blocking(held.fileno())
    os.set_blocking(held.fileno(), False)
    try:
        return held.connect_ex(address)
    finally:
        os.set_blocking(held.fileno(), was_blocking)


def _read_address(call: Call, address: int, size: int, family: int) -> bytes:
    if not _SIZES.get(family, 2) <= as_int(size) <= 128:
        raise failure(errno.EINVAL)
    if struct.unpack_from("H", given := call.read(address, as_int(size)))[0] != family:
        raise failure(errno.EAFNOSUPPORT)
    return given


def _write_address(call: Call, address: int, size_at: int, name: bytes) -> None:
    call.write(address, name[: max(0, struct.unpack("i", call.read(size_at, 4))[0])])
    call.write(size_at, struct.pack("i", len(name)))


def _as_address(given: bytes, if_foreign: int) -> _Address:
    port, host = struct.unpack_from("!H4s" if given[0] == socket.AF_INET else "!H4x16s", given, 2)
    host = host.removeprefix(_FOUR_IN_SIX)
    if any(host) and host != _LOOPBACK_SIX and (len(host), host[0]) != (4, 127):
        raise failure(if_foreign)
    return _Address(host, port)


def _path_in(given: bytes) -> str:
    """Empty for an abstract name."""
    return os.fsdecode(given[2:].partition(b"\0")[0])
