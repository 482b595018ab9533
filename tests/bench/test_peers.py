"""The peers really run the same model, and the race treats them fairly."""

import math
import random
import statistics
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from carpool.models.checkpoint import locate
from carpool_deploy.bench import report
from carpool_deploy.bench.peers import race
from carpool_deploy.bench.peers.process import Entry, start_peers
from carpool_deploy.bench.peers.standings import Standings
from carpool_deploy.bench.workloads import WORKLOADS, Item, Workload
from support.names import SMOL

# llama.cpp takes minutes to compile and OpenVINO's exporter takes 5 GB, so only slow tests
# install them. Without its exporter, OpenVINO reads a GGUF file.
READY_MADE = [
    Entry("openvino", "q8_0"),
    Entry("ctranslate2", "float32"),
    Entry("ctranslate2", "int8"),
]
LLAMA_CPP = [entry for entry in race.ENTRIES if entry.engine == "llama.cpp"]
LLAMA_CPP_OPTIONS = [
    {"unified_kv": unified_kv, "flash_attention": flash_attention}
    for unified_kv, flash_attention in product((True, False), repeat=2)
]
# The most by which a peer's tokens may, on average, score below transformers' best, in logits.
# 4-bit weights and CTranslate2's int8 hurt a random model much more than a trained one.
# Answers to the wrong prompts fall short by more than 5.
MEAN_SHORTFALL = {"float32": 1e-4, "f16": 0.01, "q8_0": 0.02, "int8": 1.5, "q4_0": 3}
TRAINED_SHORTFALL = MEAN_SHORTFALL | {"q8_0": 0.05, "int8": 0.5, "q4_0": 0.5}

F16, FLOAT32, Q8 = Entry("a", "f16"), Entry("b", "float32"), Entry("a", "q8_0")


@torch.inference_mode()
def shortfall(model, items, answers):
    """Scores each token after the peer's own earlier ones, so one swap does not spoil the rest."""
    gaps = []
    for item, answer in zip(items, answers, strict=True):
        assert len(answer) == item.new_tokens
        ids = torch.tensor([item.prompt + answer[:-1]])
        logits = model(ids, logits_to_keep=len(answer)).logits[0]
        gaps += (logits.max(dim=1).values - logits[range(len(answer)), answer]).tolist()
    return statistics.mean(gaps)


def bursts():
    """Uneven requests, then a cold prefix, the same prefix warmed, and another prefix."""
    chance = random.Random(0)

    def tokens(count):
        return chance.choices(range(100, 9000), k=count)

    first, second = tokens(40), tokens(40)
    return [
        [Item(prefix + tokens(3 + 5 * row), 2 + row % 4) for row in range(8)]
        for prefix in ([], first, first, second)
    ]


@pytest.mark.slow("llama.cpp")
@pytest.mark.parametrize("engines", ["ready-made", "llama.cpp"])
def test_each_peer_gives_transformers_tokens_also_after_it_was_stopped(folder, engines):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    entries = LLAMA_CPP if engines == "llama.cpp" else READY_MADE
    every_option = LLAMA_CPP_OPTIONS if engines == "llama.cpp" else [{}]
    with start_peers(folder, entries) as peers:
        for peer, options in product(peers, every_option):
            peer.prepare(bursts()[-1], options)
            with pytest.raises(TimeoutError):
                peer.generate(bursts()[0], seconds=0)
            for items in bursts():
                answers = peer.generate(items)
                gap = shortfall(model, items, answers)
                assert gap < MEAN_SHORTFALL[peer.entry.precision], (peer.entry, options)
        assert peer.tune(items) in every_option
    reversed_prompts = [Item(item.prompt[::-1], item.new_tokens) for item in items]
    assert shortfall(model, reversed_prompts, answers) > 5


@pytest.mark.slow
def test_each_peer_gives_the_tokens_of_a_trained_model():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    preamble = "Here are some facts that every child learns at school, written down one by one. "
    preamble += "Each of them is short and true, and can be found in any good book on the subject. "
    texts = ["The capital of France is", "Water boils at", "The largest planet in the sky is"]
    items = [Item(tokenizer.encode(preamble + text), 10) for text in texts]
    with start_peers(locate(SMOL), race.ENTRIES) as peers:
        gaps = {}
        for peer in peers:
            peer.prepare(items, {})
            answers = peer.generate(items)
            gaps[peer.entry] = shortfall(model, items, answers)
            print(peer.entry.name, round(gaps[peer.entry], 4), tokenizer.batch_decode(answers))
    assert all(gap < TRAINED_SHORTFALL[entry.precision] for entry, gap in gaps.items()), gaps


def test_the_mean_counts_the_warmed_prefix_in_place_of_the_cold_one(folder, capfd):
    workloads = [Workload("short", [(8, 4)]), WORKLOADS["shared_prefix"]]
    entries = [Entry("ctranslate2", "float32")]
    figures = race.measure({"model_id": folder}, workloads, runs=1, entries=entries)
    ratios = {name: row["carpool"]["vs_best"] for name, row in figures["race"].items()}
    assert list(ratios) == ["short", "shared_prefix", "warm_prefix"]
    expected = math.sqrt(ratios["short"] * ratios["warm_prefix"])
    assert figures["geometric_mean"]["carpool"] == pytest.approx(expected)
    report.show(figures)
    assert "over short, warm_prefix:" in capfd.readouterr().out


def test_each_precision_is_compared_with_its_own_rivals():
    standings = Standings([F16, FLOAT32, Q8])
    times = {"carpool": [1, 2, 3], "carpool int8": [1], F16.name: [4], Q8.name: [3]}
    for name, runs in times.items():
        for seconds in runs:
            standings.record(name, seconds)
    standings.record_stop(FLOAT32.name, 6)
    rows = standings.summary(64, {"carpool": False, "carpool int8": True})
    expected = {"rate": 32, "spread": 1, "runs": 3, "best_peer": "a f16", "vs_best": 2}
    assert rows["carpool"] == expected
    assert (rows["carpool int8"]["best_peer"], rows["carpool int8"]["vs_best"]) == ("a q8_0", 3)
    assert rows[FLOAT32.name] is None


def test_only_a_peer_of_its_own_class_or_a_more_precise_one_limits_a_peer():
    standings = Standings([F16, FLOAT32, Q8])
    standings.record("carpool", 1)
    standings.record(Q8.name, 1)
    assert standings.time_limit(F16) == math.inf
    standings.record(F16.name, 10)
    assert standings.time_limit(FLOAT32) == 13.5
    assert standings.time_limit(F16) == math.inf


def test_a_peer_that_was_stopped_by_a_lucky_run_gets_another_turn():
    standings = Standings([F16, FLOAT32])
    standings.record(F16.name, 10)
    standings.record_stop(FLOAT32.name, standings.time_limit(FLOAT32))
    assert not standings.could_win(FLOAT32)
    standings.record(F16.name, 14)
    assert standings.could_win(FLOAT32)
