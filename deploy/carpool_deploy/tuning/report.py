"""A tuning result as JSON, as a page with its curve, and as lines of `serving.properties`."""

import math
from html import escape
from pathlib import Path
from typing import Any

import javaproperties

from carpool.jobs.encoding import decode_text
from carpool.settings import Settings
from carpool_deploy.bundles.properties import PROPERTIES_FILE, key_of
from carpool_deploy.tuning.scores import Point
from carpool_deploy.tuning.search import Search

FORMAT_VERSION = 1

Result = dict[str, Any]

_STYLE = """body{font:15px/1.5 system-ui;max-width:46rem;margin:2rem auto;padding:0 1rem}
table{border-collapse:collapse;width:100%}td,th{text-align:right;padding:.2rem .5rem}
tr{border-bottom:1px solid #ddd}.chosen{font-weight:bold;fill:#c2410c;color:#c2410c}
pre{background:#f4f4f4;padding:1rem}svg{width:100%;font-size:12px}"""
_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 16, 620, 280


def summarise(search: Search, best: Point, settings: Settings, price: float | None) -> Result:
    scores = search.scores
    unit = "tokens" if best.new_tokens_per_s else "inputs"

    def row(point: Point) -> Result:
        rate = point.new_tokens_per_s or point.inputs_per_s
        return point.choice._asdict() | {
            "inputs_per_s": point.inputs_per_s,
            "new_tokens_per_s": point.new_tokens_per_s,
            "p95_ms": point.p95_ms,
            "cost_per_million": price and price / 3600 / rate * 1e6,
        }

    return {
        "version": FORMAT_VERSION,
        "model": settings.model_name,
        "goal_ms": scores.goal_ms,
        "meets_goal": scores.is_timely(best),
        "cost_unit": unit,
        "settings": search.settings_for(best.choice),
        "chosen": row(best),
        "trials": [row(scores.points[choice]) for choice in sorted(scores.points)],
    }


def verdict(result: Result) -> str:
    chosen = result["chosen"]
    text = f"{chosen['inputs_per_s']:,.1f} inputs a second, 95% within {chosen['p95_ms']:,.0f} ms"
    if cost := chosen["cost_per_million"]:
        text += f", at {cost:.3g} per million {result['cost_unit']}"
    if result["meets_goal"]:
        return f"{text}."
    return f"{text}. Nothing met the goal of {result['goal_ms']} ms; this is the quickest."


def settings_text(result: Result) -> str:
    return "\n".join(f"{key}={value}" for key, value in result["settings"].items())


def write_settings(source: Path, overrides: Result, settings: dict[str, str]) -> Path:
    """Writes the settings and the overrides to the current folder's file, keeping its comments."""
    text = decode_text((source / PROPERTIES_FILE).read_bytes(), "latin-1")
    properties = javaproperties.PropertiesFile.loads(text)
    properties.update({key_of(name): str(overrides[name]) for name in overrides} | settings)
    scratch = Path(f".{PROPERTIES_FILE}.new")
    scratch.write_bytes(properties.dumps().encode("latin-1", "javapropertiesreplace"))
    return scratch.replace(PROPERTIES_FILE)


def page(result: Result) -> str:
    columns = {
        "replicas": "Copies",
        "rows": "Batch cap",
        "tokens": "Token budget",
        "shapes": "Shapes",
        "inputs_per_s": "Inputs/s",
        "new_tokens_per_s": "Tokens/s",
        "p95_ms": "p95 ms",
        "cost_per_million": f"Per million {result['cost_unit']}",
    }
    shown = [key for key in columns if any(trial[key] for trial in result["trials"])]
    rows = "".join(
        f"<tr{_mark(trial, result)}>{''.join(f'<td>{_cell(trial[key])}' for key in shown)}"
        for trial in result["trials"]
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Tuning</title>'
        f"<style>{_STYLE}</style><h1>{escape(result['model'])}</h1><p>{escape(verdict(result))}"
        f"<pre>{escape(settings_text(result))}</pre>{_curve(result)}"
        f"<table><tr>{''.join(f'<th>{columns[key]}' for key in shown)}{rows}</table></html>"
    )


def _curve(result: Result) -> str:
    """Latency is on a log scale. The line joins the trials that no other beats on both counts."""
    trials = sorted(result["trials"], key=lambda trial: trial["p95_ms"])
    marks = [trial["p95_ms"] for trial in trials] + [result["goal_ms"] or trials[0]["p95_ms"]]
    low, high = math.floor(math.log10(min(marks))), math.floor(math.log10(max(marks))) + 1
    top: float = 1.1 * max(trial["inputs_per_s"] for trial in trials)

    def x(milliseconds: float) -> float:
        return round(_LEFT + _WIDTH * (math.log10(milliseconds) - low) / (high - low), 1)

    def y(rate: float) -> float:
        return round(_TOP + _HEIGHT * (1 - rate / top), 1)

    parts, frontier, best = [], [], 0.0
    step = 10 ** math.floor(math.log10(top / 2))
    step *= next(n for n in (1, 2, 5) if top / (step * n) <= 6)
    for rate in (n * step for n in range(int(top / step) + 1)):
        parts.append(f'<path d="M{_LEFT} {y(rate)}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(rate) + 4}" text-anchor="end">{rate:,g}</text>')
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<text x="{x(tick)}" y="{y(0) + 18}" text-anchor="middle">{tick:,g}</text>')
    if goal := result["goal_ms"]:
        parts.append(f'<path d="M{x(goal)} {_TOP}v{_HEIGHT}" stroke="#888" stroke-dasharray="4"/>')
        parts.append(f'<text x="{x(goal) + 4}" y="{y(0) - 6}">goal</text>')
    for trial in trials:
        across, up = x(trial["p95_ms"]), y(trial["inputs_per_s"])
        radius = 7 if trial == result["chosen"] else 4
        label = (
            f"<title>{trial['replicas']} x {trial['rows']} rows, {trial['tokens']} tokens</title>"
        )
        parts.append(
            f'<circle cx="{across}" cy="{up}" r="{radius}"{_mark(trial, result)}>{label}</circle>'
        )
        if trial["inputs_per_s"] > best:
            best = trial["inputs_per_s"]
            frontier.append(f"{across},{up}")
    return (
        '<svg viewBox="0 0 720 345" role="img" aria-label="Throughput against latency" fill="#334">'
        f'<polyline points="{" ".join(frontier)}" fill="none" stroke="#334"/>{"".join(parts)}'
        '<text x="374" y="338" text-anchor="middle">95th percentile of latency, ms</text>'
        '<text transform="translate(12 156) rotate(-90)" text-anchor="middle">inputs a second'
        "</text></svg>"
    )


def _mark(trial: Result, result: Result) -> str:
    return ' class="chosen"' if trial == result["chosen"] else ""


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return escape(str(value))
