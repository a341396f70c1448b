"""Pure functions only: nothing here looks a name up or opens a socket."""

import ipaddress
import random

import pytest

from stockade import Policy, PolicyError
from stockade.policy import domains

NOT_PUBLIC_V4 = """
    127.0.0.1 127.255.255.254 0.0.0.0 0.1.2.3 10.0.0.1 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1
    100.64.0.1 100.100.100.200 169.254.0.1 169.254.169.254 169.254.170.2 168.63.129.16 192.0.0.192 198.18.0.1
    224.0.0.1 240.0.0.1 255.255.255.255
""".split()  # noqa: SIM905
NOT_PUBLIC_V6 = ":: ::1 fe80::1 fec0::1 fc00::1 fd00:ec2::254 ff02::1 64:ff9b:1::1 2001::1 2001:db8::1".split()  # noqa: SIM905
PUBLIC = "9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 169.255.0.0 128.0.0.0 2a00::1 ::ffff:11.0.0.1 64:ff9b::b00:1"


def entries(*given):
    return Policy(allowed_domains=given).allowed_domains


def allows(entry, authority):
    return domains.matching_entry(entries(entry), domains.parse_target(authority, 443)) is not None


def may_connect(allowed, address, port=443):
    return domains.may_connect(entries(*allowed), domains.address_of(address), port)


def disguises(address):
    high, low = divmod(int(ipaddress.IPv4Address(address)), 1 << 16)
    embedded = [f"::ffff:{address}", f"::ffff:{high:x}:{low:x}", f"::{address}", f"::ffff:0:{address}"]
    return [address, *embedded, f"64:ff9b::{address}", f"2002:{high:x}:{low:x}::1"]


@pytest.mark.parametrize("address", NOT_PUBLIC_V4 + NOT_PUBLIC_V6)
def test_an_inner_address_is_refused_in_any_form_unless_listed_literally(address):
    forms = [address] if ":" in address else disguises(address)
    assert [form for form in forms if may_connect(["*", "*:443", "site.test", "*.site.test"], form)] == []
    assert may_connect([address], address)


@pytest.mark.parametrize("address", PUBLIC.split())
def test_a_public_address_passes(address):
    assert may_connect(["*"], address)


def test_a_literal_entry_opens_one_address_and_one_port():
    allowed = ["*", "*:8081", "10.0.0.1:8080", "[::1]:8080"]
    assert all(may_connect(allowed, each, 8080) for each in ("10.0.0.1", "::ffff:10.0.0.1", "0:0::1"))
    assert not any(may_connect(allowed, "10.0.0.1", port) for port in (80, 443, 8081))
    assert not any(may_connect(allowed, each, 8080) for each in ("10.0.0.2", "127.0.0.1"))


def test_nothing_that_the_standard_library_calls_inner_is_public():
    chance = random.Random(0)
    addresses = [ipaddress.IPv4Address(chance.getrandbits(32)) for _ in range(5000)]
    addresses += [ipaddress.IPv6Address(chance.getrandbits(128)) for _ in range(2000)]
    inner = [each for each in addresses if not each.is_global or each.is_multicast]
    assert len(inner) > 100
    assert [each for each in inner if domains.is_public(each)] == []


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("site.test", "site.test site.test:80 SITE.Test site.test.", "a.site.test mysite.test site.test:8080 test"),
        ("*.site.test", "a.site.test a.b.site.test:80", "site.test mysite.test a.site.test.other.test a.site.test:22"),
        ("site.test:8080", "site.test:8080", "site.test:80 site.test:443"),
        ("*.site.test:8080", "a.site.test:8080", "a.site.test"),
        (" Site.TEST. ", "site.test", "site.test.test"),
        ("bücher.test", "xn--bcher-kva.test BÜCHER.test", "bucher.test"),
        ("*", "site.test a.b.test:80", "site.test:22"),
        ("10.0.0.1:81", "10.0.0.1:81 [::ffff:10.0.0.1]:81", "10.0.0.1:80 10.0.0.11:81"),
        ("::1", "[::1] [0:0::1]:80", "[::1]:81 [::2]"),
    ],
)
def test_what_an_entry_covers(entry, allowed, refused):
    assert [each for each in f"{allowed} {refused}".split() if allows(entry, each)] == allowed.split()


def test_an_empty_list_covers_nothing():
    assert domains.matching_entry(entries(), domains.parse_target("site.test", 443)) is None


NUMERIC = [
    "2130706433",
    "0x7f000001",
    "0x7f.1",
    "127.1",
    "0177.0.0.1",
    "127.0.0.01",
    "0",
    "127.0.0.1.",
    "\uff11\uff12\uff17.0.0.1",
]
MALFORMED = [
    *("", ".", "a..test", "a b.test", "a.test\n.b", "a.test\0.site.test", "user@site.test", "a.test/.site.test"),
    *("a.test#.site.test", "a.test\\.site.test", "site.test:0", "site.test:65536", "site.test:", "site.test:80:80"),
    *("[fe80::1%eth0]", "[::1", "a" * 64 + ".test", "a." * 130 + "test", "%61.test"),
]


@pytest.mark.parametrize("host", NUMERIC + MALFORMED, ids=lambda host: ascii(host[:30]))
def test_a_number_in_disguise_or_a_malformed_name_is_no_host(host):
    with pytest.raises(ValueError):
        domains.parse_target(host, 80)
    with pytest.raises(PolicyError, match="allowed_domains"):
        entries(host.replace("/", "//"))  # with one slash it is a path


@pytest.mark.parametrize("entry", ["*site.test", "a.*.test", "site.*", "*.", "*.0.0.1", "*.10.0.0.1", "10.0.0.0/8", 3])
def test_an_entry_that_would_not_mean_what_it_seems_to_is_refused(entry):
    with pytest.raises(PolicyError, match="allowed_domains"):
        entries(entry)
