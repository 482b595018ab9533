"""The table in docs/limits.md: what is at a limit is served, and what is past it is named."""

import json
import tracemalloc

import pytest

from carpool.protocol.wire import RawRequest
from support.in_process import answers, ask, load_service, replies, shared_service

ONE = {"max_new_tokens": 1}


def nested(depth):
    return {"prompt": "a", "metadata": json.loads('{"a":' * (depth - 1) + "1" + "}" * (depth - 1))}


def schema(size):
    return {"type": "json", "value": '{"type": "integer"}'.ljust(size)}


@pytest.mark.parametrize(
    ("body", "limit", "status"),
    [
        (nested, 64, 400),
        (lambda n: ask(["a"] * n, **ONE), 64 + 4096, 413),
        (lambda n: ask("a" * (n - 1), **ONE), 256, 400),
        (lambda n: ask("a", n=n, do_sample=True, **ONE), 128, 400),
        (lambda n: ask("a", n=n, num_beams=n, **ONE), 128, 400),
        (lambda n: ask("a", stop=["b"] * n, **ONE), 64, 400),
        (lambda n: ask("a", stop="b" * n, **ONE), 1024, 400),
        (lambda n: ask("a", grammar=schema(n), **ONE), 100_000, 400),
        (lambda n: {"messages": [{"role": "user"}] * n, "truncate": True, **ONE}, 10_000, 400),
    ],
)
def test_at_a_limit_and_past_it(tiny, body, limit, status):
    served, refused = (replies(shared_service(tiny()), body(n))[0] for n in (limit, limit + 1))
    assert (served.status, refused.status) == (200, status)
    assert str(limit) in refused.body


@pytest.mark.parametrize(
    ("item", "count", "most_times_its_size"), [(b"[]", 3_000_000, 3), (b'"a"', 500_000, 8)]
)
def test_a_huge_list_is_refused_before_memory_is_spent(tiny, item, count, most_times_its_size):
    service, body = shared_service(tiny()), b"[%b]" % b",".join([item] * count)
    tracemalloc.start()
    (reply,) = replies(service, RawRequest(body))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reply.status == 413
    assert peak < most_times_its_size * len(body)


@pytest.mark.parametrize("pattern", ["(a{1000}){1000}{1000}", "(" * 9000 + ")" * 9000, "(a|aa)*b"])
def test_a_costly_regex_is_followed_or_refused(tiny, pattern):
    body = ask("a", grammar={"type": "regex", "value": pattern})
    assert replies(shared_service(tiny()), body)[0].status in (200, 400)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_salt_keeps_prefix_caches_apart(tiny, beams):
    service, prompt = load_service(tiny()), "a prompt that fills two whole blocks"

    def result(text, salt):
        return answers(service, ask(text, cache_salt=salt, num_beams=beams, details=True))[0]

    results = [result(prompt, salt) for salt in ("one", "two", None, "one", "two", None)]
    assert [each["details"]["cached_tokens"] for each in results] == [0, 0, 0, 32, 32, 32]
    assert len({each["generated_text"] for each in results}) == 1
