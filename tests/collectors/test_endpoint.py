import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hbmtop.base.errors import UsageError
from hbmtop.collectors.endpoint import Endpoint, short_name


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("8000", "http://localhost:8000"),
        (" :8000 ", "http://localhost:8000"),
        ("HTTP://Box17:8000/v1/", "http://box17:8000"),
        ("http://box:8000/metrics", "http://box:8000"),
        ("http://box:8000/v1/chat/completions", "http://box:8000"),
        ("https://box/llm/a/v1?key=secret", "https://box/llm/a"),
        ("[::1]:8000", "http://[::1]:8000"),
        ("http://me:secret@box:8000", "http://box:8000"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, url):
    assert Endpoint.parse(typed).url == url
    assert "secret" not in repr(Endpoint.parse(typed))


@pytest.mark.parametrize(
    "typed", ["", "ftp://box", "box:99999", "box:abc", "http://", "::1:8000", "a b:80", "http://me:12/secret@box:80"]
)
def test_a_bad_address_is_refused_without_its_password(typed):
    with pytest.raises(UsageError, match="http://HOST:PORT") as caught:
        Endpoint.parse(typed)
    assert "secret" not in str(caught.value)


def test_a_server_on_this_host_is_named_by_its_port():
    urls = ("http://127.0.0.1:8001", "http://[::1]:8001", "https://box17:8001")
    assert list(map(short_name, urls)) == [":8001", ":8001", "box17:8001"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(["http://", ":", "/", "@", "[", "]", "::1", "80", "a", ".", "%", "é", "\n", "?"])))
def test_any_text_is_refused_or_gives_an_address_that_reads_the_same_again(parts):
    try:
        endpoint = Endpoint.parse("".join(parts))
    except UsageError:
        return
    assert Endpoint.parse(endpoint.url) == endpoint
