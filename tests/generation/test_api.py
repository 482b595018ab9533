import itertools
from concurrent.futures import ThreadPoolExecutor

import carpool
from carpool.service.read_ahead import WINDOW_BATCHES
from support.in_process import assert_no_leak, shared_model, shared_service
from support.oracle import oracle


def test_a_prompt_may_be_token_ids(tiny):
    model, plain = shared_model(tiny()), oracle(tiny())
    expected = {"generated_text": plain.text("hello")}
    assert model.generate(plain.encode("hello")) == expected
    assert model.generate([plain.encode("hello"), "hello"]) == [expected, expected]


def test_a_list_is_not_bound_by_the_servers_queue(tiny):
    model = shared_model(tiny(), max_queued_inputs=0, max_batch_inputs=2)
    assert len(model.generate(list("abcdefg"), max_new_tokens=1)) == 7


def test_map_reads_lazily_keeps_the_batch_full_and_keeps_order(tiny):
    service = shared_service(tiny(), max_batch_inputs=4)
    numbers = itertools.count()
    results = carpool.Model(service).map(
        ("" if n == 2 else str(n) for n in numbers), max_new_tokens=3, details=True
    )
    first = list(itertools.islice(results, 10))
    results.close()
    assert first.pop(2)["code"] == 400
    expected = [oracle(tiny()).text(str(n), max_new_tokens=3) for n in range(10) if n != 2]
    assert [result["generated_text"] for result in first] == expected
    assert {result["details"]["peak_batch_size"] for result in first} == {4}
    assert next(numbers) <= 10 + 4 * WINDOW_BATCHES
    assert_no_leak(service)


def test_threads_may_share_a_model(tiny):
    prompts = [f"thread {n}" for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(shared_model(tiny()).generate, prompts))
    assert results == [{"generated_text": oracle(tiny()).text(prompt)} for prompt in prompts]
