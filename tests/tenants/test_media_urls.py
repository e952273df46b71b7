"""Media URL parsing and address classification. Pure functions: nothing is resolved or fetched."""

import json
from ipaddress import ip_address
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from urllib3.util import parse_url
from yarl import URL

from warmfleet.prompts.body import RequestBody
from warmfleet.tenants.media_urls import (
    MAX_MEDIA_HOSTS,
    MediaUrlError,
    get_media_hosts,
    is_allowed_host,
    is_public_address,
    normalize_host_pattern,
    parse_ip_address,
)


def parse_hosts(*urls):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    document = {"messages": [{"role": "user", "content": content}]}
    return get_media_hosts(RequestBody.parse(json.dumps(document).encode()))


@pytest.mark.parametrize(
    "address",
    """0.0.0.0 127.0.0.1 127.255.0.9 10.96.0.1 172.31.0.1 192.168.1.1 100.100.100.200 198.18.0.1
    169.254.169.254 192.0.0.192 168.63.129.16 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1
    fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 ::ffff:0:10.0.0.1
    64:ff9b::169.254.169.254 64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1""".split(),  # noqa: SIM905
)
def test_internal_address_is_not_public(address):
    assert not is_public_address(ip_address(address))


@pytest.mark.parametrize(
    "address", ["93.184.215.14", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
)
def test_global_unicast_address_is_public(address):
    assert is_public_address(ip_address(address))


@pytest.mark.parametrize(
    ("url", "expected_host"),
    [
        ("https://CDN.example/a b.png?x=@y#z", "cdn.example"),
        ("HTTP://cdn.example.:8080", "cdn.example."),
        ("http://user:p%40ss@cdn.example/", "cdn.example"),
        ("http://cdn.example:x@other.example/", "other.example"),
        ("http://cdn.example#@other.example/", "cdn.example"),
        ("http://my_bucket.1cdn.example?a", "my_bucket.1cdn.example"),
        ("http://Bücher.example/é.png", "xn--bcher-kva.example"),
        ("http://10.0.0.1:80/", "10.0.0.1"),
        ("http://[0:0::0001]:80/", "::1"),
    ],
)
def test_host_is_normalized(url, expected_host):
    assert parse_hosts(url) == {expected_host}


@pytest.mark.parametrize(
    "url",
    [
        "file:///data/a.png",
        "/data/a.png",
        "ftp://cdn.example/",
        "httpx://cdn.example/",
        " http://cdn.example/",
        "http:cdn.example",
        "http:///cdn.example",
        "http://cdn.example\\@127.0.0.1/",
        "http://a@cdn.example@127.0.0.1/",
        "http://cdn.example\n.127.0.0.1/",
        "http://%31%32%37.0.0.1/",
        "http://2130706433/",
        "http://0x7f000001/",
        "http://0177.0.0.1/",
        "http://127.1/",
        "http://127.0.0.1./",
        "http://127\u30020\u30020\u30021/",
        "http://\uff11\uff12\uff17.0.0.1/",
        "http://[::1%25lo]/",
        "http://[127.0.0.1]/",
        "http://a..example/",
        "http://\ud800.example/",
        f"http://{'a' * 64}.example/",
    ],
    ids=ascii,
)
def test_ambiguous_or_non_http_url_is_rejected(url):
    with pytest.raises(MediaUrlError, match="Invalid media"):
        parse_hosts(url)


def test_inline_and_absent_media_has_no_host():
    assert parse_hosts("data:image/png;base64,AAAA", "DATA:,", "", None) == set()


def test_host_count_is_bounded_and_url_count_is_not():
    urls = [f"http://host{index}.example/" for index in range(MAX_MEDIA_HOSTS + 1)]
    assert len(parse_hosts(*urls[:-1] * 10)) == MAX_MEDIA_HOSTS
    with pytest.raises(MediaUrlError, match=f"more than {MAX_MEDIA_HOSTS} hosts"):
        parse_hosts(*urls)


FRAGMENTS = [
    "a.example",
    "127.0.0.1",
    "[::1]",
    "0x7f",
    "%40",
    "%2e",
    *"B.:@/\\?#[];1- \t\nüß\u212a",
]


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map("".join))
def test_accepted_url_has_the_same_host_in_vllms_parsers(authority):
    url = "http://" + authority
    try:
        (host,) = parse_hosts(url)
        normalized_url = parse_url(url).url
        # vLLM passes urllib3's form of the URL to aiohttp (yarl) or requests (urlsplit).
        engine_hosts = {URL(normalized_url).raw_host, urlsplit(normalized_url).hostname}
    except ValueError:
        return
    assert {str(parse_ip_address(name) or name) for name in engine_hosts} == {host}


@pytest.mark.parametrize(
    ("pattern", "host", "expected"),
    [
        ("Images.Internal", "images.internal.", True),
        ("images.internal", "x.images.internal", False),
        ("images.internal", "images.internal.example", False),
        ("*.internal", "a.b.internal", True),
        ("*.internal", "notinternal", False),
        ("FD00:0::1", "fd00::1", True),
    ],
)
def test_allowed_host_patterns(pattern, host, expected):
    assert is_allowed_host(host, {normalize_host_pattern(pattern)}) is expected


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_url_in_a_messages_reasoning_is_found(field):
    part = {"type": "prompt_embeds", "uuid": "1", "image_url": "http://127.0.0.1:1/a.png"}
    body = json.dumps({"messages": [{"role": "assistant", field: part}]})
    assert get_media_hosts(RequestBody.parse(body.encode())) == {"127.0.0.1"}
