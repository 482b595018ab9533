"""The peers really run the same model, and the race's ratios follow from its rates."""

import shutil

import pytest

from carpool_deploy.bench import report
from carpool_deploy.bench.peers import race
from carpool_deploy.bench.workloads import WORKLOADS, Item
from support.needs import require
from support.oracle import oracle


def test_each_peer_gives_transformers_tokens_and_a_slow_one_is_stopped(folder):
    require(shutil.which("llama-server"), "llama-server")
    items = [Item(list(range(100, 100 + length)), 1) for length in range(20, 44)]
    expected = [oracle(folder).ids(item.prompt, max_new_tokens=1) for item in items]
    with race.started(folder) as peers:
        for peer in peers:
            agreeing = sum(a == b for a, b in zip(peer.generate(items), expected, strict=True))
            # Rounding moves a few, and CTranslate2's int8 many. A wrong model would match none.
            assert agreeing >= (3 if peer.precision == "int8" else 14), peer.name
        with pytest.raises(TimeoutError):
            peer.generate([Item([5], 900)], seconds=0.001)
        assert len(peer.generate([Item([5], 3)])[0]) == 3


def test_the_summary_compares_each_precision_with_its_own_rivals(folder, capsys):
    seconds = {"carpool": [1, 2, 3], "carpool int8": [1], "a f16": [4], "b float32": [float("inf")]}
    seconds |= {"a q8_0": [3], "b int8": [5]}
    limits = race.Limits({"bandwidth": 1e9, "arithmetic": 1e12}, 2_000_000, 500_000, 2)
    row = race._summarise(WORKLOADS["single"], seconds, dict.fromkeys(race._OURS, limits))
    assert row["carpool"] == {
        "rate": 32,
        "spread": 1,
        "best_peer": "a f16",
        "vs_best": 2,
        "bound": "bandwidth",
        "share_of_limit": 0.16,
    }
    assert (row["carpool int8"]["best_peer"], row["carpool int8"]["vs_best"]) == ("a q8_0", 3)
    figures = {"model": "m", "race": {"single": row}, "limits": {"carpool": limits.rates}}
    report.show(figures | {"geometric_mean": {"carpool": 2}})
    assert "stopped" in capsys.readouterr().out
