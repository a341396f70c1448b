import contextlib
import ssl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.gate.network import tls

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
NAMES = st.text("abcxyz019-.", min_size=1, max_size=100)
OTHER_EXTENSIONS = st.lists(st.tuples(st.integers(1, 0xFFFF), st.binary(max_size=40)), max_size=4)


def sized(width, content):
    return len(content).to_bytes(width) + content


def naming(*names, kind=0):
    return 0, sized(2, b"".join(bytes([kind]) + sized(2, name.encode()) for name in names))


def hello(*extensions, trailer=b""):
    listed = b"".join(kind.to_bytes(2) + sized(2, content) for kind, content in extensions)
    start = b"\3\3" + bytes(32) + sized(1, b"") + sized(2, b"\x13\1") + sized(1, b"\0")
    return b"\1" + sized(3, start + sized(2, listed) + trailer)


def records(message, size=1 << 14):
    return b"".join(b"\x16\3\1" + sized(2, message[at : at + size]) for at in range(0, len(message), size))


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("name", ["site.test", None])
def test_a_real_clients_hello_is_read_once_it_is_whole(version, name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname, context.maximum_version = False, version
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    data = outgoing.read()
    assert tls.server_name(data) == name
    for length in range(len(data)):
        with pytest.raises(tls.Incomplete):
            tls.server_name(data[:length])


@seeded
@given(NAMES, OTHER_EXTENSIONS, OTHER_EXTENSIONS, st.integers(1, 400), st.binary(max_size=20))
def test_the_name_is_found_however_the_hello_is_laid_out(name, before, after, record_size, what_follows):
    assert tls.server_name(records(hello(*before, naming(name), *after), record_size) + what_follows) == name


@seeded
@given(NAMES, st.integers(1, 0xFFFF))
def test_a_name_inside_another_extension_is_not_taken(name, kind):
    assert tls.server_name(records(hello((kind, b"\0\0" + sized(2, naming(name)[1]))))) is None


@settings(seeded, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 76), st.integers(0, 255)), max_size=4), st.binary(max_size=30))
def test_a_damaged_hello_gives_a_name_that_it_holds_or_one_of_two_errors(changes, tail):
    data = bytearray(records(hello(naming("site.test"), (21, b"pad"))) + tail)
    for at, byte in changes:
        data[at] = byte
    with contextlib.suppress(ValueError, tls.Incomplete):
        name = tls.server_name(bytes(data))
        assert name is None or name.encode() in data


IRREGULAR = {
    "two names": records(hello(naming("site.test", "other.test"))),
    "two extensions": records(hello(naming("site.test"), naming("other.test"))),
    "a name after the list": records(hello((0, naming("site.test")[1] + naming("other.test")[1]))),
    "two hellos": records(hello(naming("site.test")) + hello(naming("other.test"))),
    "another kind of name": records(hello(naming("site.test", kind=1))),
    "bytes after the extensions": records(hello(naming("site.test"), trailer=b"\0")),
    "not ASCII": records(hello(naming("sïte.test"))),
    "not a hello": records(b"\2" + hello(naming("site.test"))[1:]),
    "an empty record": b"\x16\3\1\0\0" * 10,
    "endless": records(b"\1\xff\xff\xff" + bytes(100_000)),
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("case", IRREGULAR)
def test_an_irregular_hello_is_refused(case):
    with pytest.raises(ValueError):
        tls.server_name(IRREGULAR[case])
