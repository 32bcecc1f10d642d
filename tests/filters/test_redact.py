from ipaddress import IPv4Address, IPv6Address

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.parts.redact import EMAIL, IPV4, IPV6, redacted

CAUGHT = [
    ("Write to ann@mail.example.", "Write to {e}."),
    ("<ann.lee+news@a.b-c.example.co.uk>, 'o'brien@x.example'", "<{e}>, '{e}'"),
    ("a@x.example,b@y.example;c@z.example d@w.example/e@v.example", "{e},{e};{e} {e}/{e}"),
    ("mailto:ANN@MAIL.EXAMPLE?subject=hi", "mailto:{e}?subject=hi"),
    ("ask...ann@example.org.Then wait", "ask...{e}.Then wait"),
    ("josé@bücher.example иван@пример.рф 12345@163.example", "{e} {e} {e}"),
    ("请联系ann@mail.example获取", "请联系{e}获取"),
    ("ann@example.org(work) _bob@example.org_", "{e}(work) _{e}_"),
    ("It came from 203.0.113.7.", "It came from {4}."),
    ("10.0.0.1,10.0.0.2 10.0.0.3-10.0.0.4 10.0.0.0/255.0.0.0", "{4},{4} {4}-{4} {4}/{4}"),
    (
        "http://198.51.100.4:8080/a root@10.1.2.3 ip=10.1.2.3 ip.addr==10.1.2.3",
        "http://{4}:8080/a root@{4} ip={4} ip.addr=={4}",
    ),
    ("IPv4 192.168.001.010, server 1.2.3.4 (dev 8.8.8.8)", "IPv4 {4}, server {4} (dev {4})"),
    ("The conversion 10.1.2.3 failed. 地址10.1.2.3。", "The conversion {4} failed. 地址{4}。"),
    ("Hosts:\n10.1.2.3\n203.0.113.9. Then", "Hosts:\n{4}\n{4}. Then"),
    ("From 2001:db8:85a3::8a2e:370:7334.", "From {6}."),
    ("2001:0DB8:0000:0000:0000:ff00:0042:8329: refused", "{6}: refused"),
    ("http://[2001:db8::7]:443/ [::1]:80 2001:db8::7:54321", "http://[{6}]:443/ [{6}]:80 {6}:54321"),
    ("fe80::1%eth0,2001:db8::/32 ::ffff:203.0.113.7 ::1", "{6}%eth0,{6}/32 {6} {6}"),
    ("IPv6:2001:db8::7 addr:fe80::2 source:2001:db8::8 地址:fd00::5", "IPv6:{6} addr:{6} source:{6} 地址:{6}"),
]
KEPT = [
    "a@b, user@localhost, @decorator, +@app.route('/'), @ann.lee, me @ home.example, 3@4.50",
    "pkg@1.2.3 @scope/pkg@1.0.0-beta.rc lib@v2.1.x logo@2x.png getty@tty1.service git@host.example:own/repo",
    "y = x@self.weight + a@b.transpose() + a@b.T + q@k.mT + x@layer.weight",
    "version 1.2.3.4, Version: 1.2.3.4, v1.2.3.4, v. 1.2.3.4, __version__ = '1.2.3.4', AssemblyVersion(\"1.0.0.0\")",
    "1.2.3.4.5 1.3.6.1.4.1 1.2.3 256.1.1.1 1.2.3.4567 10.0.19041.1 1.2.3.4a 1.200.000.000",
    "pkg==1.2.3.4 pkg>=1.2.3.4 Chrome/120.0.0.0 lib.so.1.2.3.4 pkg-1.2.3.4.tar.gz 1.2.3.4-rc1",
    "see section 6.1.2.3 and § 4.3.2.1\n\t6.1.2.3. Proposed updates",
    "12:30, 12:30:45, 2020-01-02T03:04:05.678+01:00, 01:02:03:04, John 3:16, 3:6::8:16",
    "x[::2] x[::1] x[1::2] x[::-1] x[:, ::1] x[2000::2] f()[::1] x[a::b]",
    "std::vector a::b Face::Add dead::beef ns::abc1::def ::add f :: a -> b, as follows:: A1::B2",
    "00:1a:2b:3c:4d:5e 00:11:22:33:44:55:66:77 43:51:43:a1:b5:fc:8b:b7:0a:3a:a9:b1:0f:66:73:a8 0000:00:1f.2",
]


def redact(*texts, kinds=("email", "ip")):
    before = pa.array([b"x@y.example", *(text.encode() for text in texts)], pa.large_binary())[1:]
    after, changed = redacted(before, kinds)
    assert after.type == pa.large_binary()
    found = [text.decode() for text in after.to_pylist()]
    assert changed.tolist() == [new != old for new, old in zip(found, texts, strict=True)]
    return found


@pytest.mark.parametrize(("text", "expected"), CAUGHT)
def test_addresses_are_replaced(text, expected):
    expected = expected.replace("{e}", EMAIL).replace("{4}", IPV4).replace("{6}", IPV6)
    assert redact("none", text, "", expected) == ["none", expected, "", expected]


@pytest.mark.parametrize("text", KEPT)
def test_what_only_resembles_an_address_stays(text):
    assert redact(text) == [text]


def test_each_kind_is_its_own():
    text = "ann@mail.example at 10.1.2.3 or fe80::1"
    assert redact(text, kinds=["email"]) == [f"{EMAIL} at 10.1.2.3 or fe80::1"]
    assert redact(text, kinds=["ip"]) == [f"ann@mail.example at {IPV4} or {IPV6}"]
    assert redact() == []


@settings(max_examples=200)
@given(
    st.integers(0, 2**32 - 1),
    st.lists(st.just(0) | st.integers(0, 0xFFFF), min_size=7, max_size=7),
    st.sampled_from(["{}", "from {}.", "({})", '"{}",', "at {}: no", "[{}]:22", "é\n{}\n"]),
)
def test_any_public_address_is_caught(number, groups, frame):
    six = IPv6Address(":".join(f"{group:x}" for group in (0x2A01, *groups)))
    texts = [frame.format(each) for each in (IPv4Address(number), six.compressed, six.exploded.upper())]
    assert redact(*texts) == [frame.format(each) for each in (IPV4, IPV6, IPV6)]


@pytest.mark.parametrize("unit", ["a", "a.", "@", "a@", "1.", ":", "1:", "ab::", "a-"])
def test_long_runs_are_passed_over(unit):
    """With a pattern that retries, this would take hours."""
    run = unit * 100_000
    assert redact(f"@{run} ann@mail.example 10.1.2.3 fe80::1 ")[0].endswith(f"{unit} {EMAIL} {IPV4} {IPV6} ")
