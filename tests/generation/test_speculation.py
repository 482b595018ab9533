"""Guessing saves passes, and changes no answer."""

import random

import pytest

from carpool.generation import speculation
from carpool.generation.ngram_proposer import NgramProposer
from carpool.scheduler.cost_model import CostModel
from support.in_process import answers, ask, assert_no_leak, finish, load_service, submit

# The bias leaves a tiny model three tokens, so that its text repeats by chance.
REPETITIVE = {"max_new_tokens": 60, "details": True, "logit_bias": {70: 30, 71: 30, 72: 30}}


@pytest.fixture(autouse=True)
def guesses_are_cheap(monkeypatch):
    """Or the machine's timing would decide whether there are any."""
    monkeypatch.setattr(CostModel, "overhead_tokens", 100)


@pytest.fixture
def confirmed(monkeypatch):
    real, seen = speculation.DraftTokens.accept, []

    def counting(*arguments):
        for pair in real(*arguments):
            seen.append(pair)
            yield pair

    monkeypatch.setattr(speculation.DraftTokens, "accept", counting)
    return seen


def tokens(results):
    return [(r["generated_text"], [t["id"] for t in r["details"]["tokens"]]) for r in results]


@pytest.mark.parametrize("settings", [{}, {"kv_cache_mb": 0.04}, {"native_kernels": False}])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"do_sample": True, "seed": 3, "top_p": 0.9},
        {"repetition_penalty": 1.05, "frequency_penalty": 0.1},
        {"no_repeat_ngram_size": 6},
    ],
)
def test_answers_are_unchanged(tiny, confirmed, settings, parameters):
    body = ask(["a", "hello", "x y z"], **REPETITIVE, **parameters)
    plain = answers(load_service(tiny(), speculation=False, **settings), body)[0]
    assert not confirmed
    service = load_service(tiny(), **settings)
    assert tokens(answers(service, body)[0]) == tokens(plain)
    assert confirmed
    assert_no_leak(service)


def test_a_loop_takes_few_passes_and_ends_at_its_length_or_stop_string(tiny):
    service, loop = load_service(tiny()), {"logit_bias": {70: 100}, "details": True}
    request = submit(service, ask("a", max_new_tokens=100, **loop))
    assert len(finish(service)) < 25
    text = request.jobs[0].answers[0].text
    assert text == text[0] * 100
    (stopped,) = answers(service, ask("a", max_new_tokens=100, stop=[text[:37]], **loop))
    assert stopped["details"]["generated_tokens"] == 37


def test_guessing_stops_while_it_fails_and_starts_again_when_the_text_repeats():
    text, lookup = random.Random(0).choices(range(12), k=400), NgramProposer()
    guesses = [lookup.propose(text[:end], cost_per_token=0.5) for end in range(1, 401)]
    assert not any(guesses[300:])
    text += list(range(100, 130)) * 2
    guesses = [lookup.propose(text[:end], cost_per_token=0.5) for end in range(401, 451)]
    assert guesses[-1][:2] == text[450:452]
