import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from carpool.settings import Settings
from carpool_deploy.bundles.bundle import Bundle
from carpool_deploy.tuning import report, search
from carpool_deploy.tuning.delay import best_delay_ms
from carpool_deploy.tuning.replicas import Loaded
from carpool_deploy.tuning.scores import Choice
from carpool_deploy.tuning.search import Search
from carpool_deploy.tuning.trial import Finished
from support.commands import carpool, write_lines


class Modelled:
    """Copies whose pass takes 10 ms, and 1 ms more for each row."""

    loaded = Loaded(rows=256, tokens=1024, on_gpu=False, on_vllm=False)

    def __init__(self, settings, count, sample):
        self.count = count

    def measure(self, load):
        seconds = self.count * (10 + load.rows) / 1000 * (1.2 if load.tokens < 512 else 1)
        rows = load.rows
        return [Finished(seconds, [20] * rows, [0] * rows, [seconds] * rows)] * self.count

    def close(self):
        pass


@pytest.mark.parametrize(
    ("goal_ms", "rows", "is_met"), [(None, 128, True), (30, 16, True), (5, 1, False)]
)
def test_the_smallest_batch_within_5_percent_of_the_top(monkeypatch, goal_ms, rows, is_met):
    monkeypatch.setattr(search, "Replicas", Modelled)
    searching = Search(settings := Settings(served_model_name="<b>x"), [], 600, goal_ms)
    best = searching.run(with_shapes=False)
    assert best.choice[:2] == (1, rows) and best.choice.tokens >= 512
    result = report.summarise(searching, best, settings, price=3.6)
    assert result["meets_goal"] == is_met
    assert result["chosen"]["cost_per_million"] == pytest.approx((10 + rows) / rows)
    assert "<b>" not in report.page(result) and "Per million inputs" in report.page(result)
    top = rows if goal_ms else 256
    assert searching.grid(Choice(1, 1, 1024)) == pytest.approx((1 / 11) / (top / (10 + top)))


class BetterApart(Modelled):
    """Two copies beat one by a third, and each trial takes its two waves on a pretended clock."""

    now = 0.0

    def measure(self, load):
        seconds = (10 + load.rows) / 100 * (1.5 if self.count > 1 else 1)
        BetterApart.now += seconds + max(seconds, load.seconds)
        if BetterApart.now > load.give_up_at:
            return None
        rows = load.rows
        return [Finished(seconds, [20] * rows, [0] * rows, [seconds] * rows)] * self.count


@pytest.mark.parametrize(("budget", "share"), [(10, 0.75), (30, 0.9), (120, 0.95)])
def test_a_short_budget_still_reaches_the_replicas(monkeypatch, budget, share):
    monkeypatch.setattr(search, "Replicas", BetterApart)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: BetterApart.now))
    monkeypatch.setattr(search.resources, "cores", lambda: 2)
    monkeypatch.setattr(search.resources, "free_memory", lambda: 2**30)
    searching = Search(Settings(), [], budget, None)
    chosen = searching.run(with_shapes=False).choice
    assert chosen.replicas == 2 and searching.grid(chosen) > share


class SlowWhenLarge(Modelled):
    """A fixed shape of over 16 rows takes too long to be used, so its rows run one by one."""

    def __init__(self, settings, count, sample):
        self.count, self.shapes = count, settings.shapes

    def measure(self, load):
        (run,) = super().measure(load)
        return [replace(run, seconds=load.rows * 0.011) if self.shapes and load.rows > 16 else run]


def test_fixed_shapes_grow_only_while_that_pays(monkeypatch):
    monkeypatch.setattr(search, "Replicas", SlowWhenLarge)
    chosen = Search(Settings(), [], 600, None).run(with_shapes=True).choice
    assert (chosen.rows, chosen.shapes) == (16, "1,16x32")


def test_no_wait_is_recommended_where_a_batch_saves_nothing():
    assert best_delay_ms({1: 0.1, 8: 0.8}, 8) == 1


@pytest.mark.slow
def test_dynamic_mode_is_tuned_and_written(tiny):
    Path("serving.properties").write_text("# Ours, café\nbatch_size=8\noption.truncate=true\n")
    sample = write_lines("sample.jsonl", ["", *(f"row {n}" for n in range(40))])
    flags = ["--model", tiny(), "-p", "max_new_tokens=2", "--budget=6", "--price=1", "--json"]
    result = json.loads(carpool("tune", sample, *flags, "--write").stdout)
    assert len(result["trials"]) > 3 and result["cost_unit"] == "tokens"
    written = Bundle.open().settings({})
    assert written.max_batch_inputs == result["chosen"]["rows"]
    assert written.max_batch_delay == int(result["settings"]["max_batch_delay"])
    assert written.truncate and written.model_id == tiny() and written.batch_size > 1
    assert Path("serving.properties").read_text().startswith("# Ours, café\n")
    assert Path("tune.html").read_text().count("<circle") == len(result["trials"])
