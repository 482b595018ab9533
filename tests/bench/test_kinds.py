"""The benchmarks run, and what does not depend on timing comes out right."""

import pytest

from carpool_deploy.bench import overheads, real_text, speed_ups
from carpool_deploy.bench.workloads import WORKLOADS


def test_quality_tells_int8_from_full_precision(folder, monkeypatch):
    monkeypatch.setattr(real_text, "_PASSAGES", 2)
    rows = real_text.quality({"model_id": folder})["workloads"]
    assert rows["carpool"]["perplexity_rise_%"] == pytest.approx(0, abs=0.01)
    assert 50 < rows["carpool int8"]["same_top_token_%"] < rows["carpool"]["same_top_token_%"]


def test_speculation_changes_no_answer(folder, monkeypatch):
    monkeypatch.setattr(real_text, "_ANSWER_TOKENS", 8)
    rows = real_text.speculation({"model_id": folder}, runs=1)["workloads"]
    assert [row["changed"] for row in rows.values()] == [0, 0, 0]


def test_each_rung_adds_its_speed_up(folder, caplog):
    caplog.set_level("INFO", "carpool")
    rows = speed_ups.measure({"model_id": folder}, [WORKLOADS["single"]], runs=1)["workloads"]
    paths = dict(zip(rows, (m for m in caplog.messages if "KV memory holds" in m), strict=True))
    assert "runs padded on cpu in float32;" in paths["none"]
    assert all(name in paths[name] for name in list(rows)[3:] if name != "dtype=auto")


def test_the_varied_sampling_settings_all_differ():
    assert len({overheads.varied_sampling(row)["temperature"] for row in range(32)}) == 32
