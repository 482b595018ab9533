"""Prints a benchmark's figures as a table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Figures = dict[str, Any]

_RACE_WIDTH = 110  # In 80 columns, the names of peers and workloads would be cut.


def show(figures: Figures) -> None:
    if "race" in figures:
        _show_race(figures)
    else:
        _show_table(figures)


def _show_table(figures: Figures) -> None:
    workloads: dict[str, dict[str, float]] = figures["workloads"]
    columns = list(next(iter(workloads.values())))
    title = f"{figures['model']}: {figures.get('measure', 'output tokens per second')}"
    table = Table(title=Text(title), box=box.SIMPLE, min_width=min(80, len(title)))
    table.add_column("workload", no_wrap=True)
    for column in columns:
        table.add_column(column.replace("_", " "), justify="right")
    for name, row in workloads.items():
        table.add_row(name, *(_cell(column, row[column]) for column in columns))
    console = Console()
    console.print(table)
    if "transformers" in figures.get("precision", {}):
        console.print(_compare_precisions(figures["precision"]))
    if "three_prompts_vs_one" in figures:
        console.print(f"Three prompts take {figures['three_prompts_vs_one']:.2f}x the time of one.")
    if "run_vs_engine" in figures:
        console.print(f"A run goes at {figures['run_vs_engine']:.2f}x the rate of Model.map.")


def _compare_precisions(precision: dict[str, str]) -> str:
    ours, theirs = precision["carpool"], precision["transformers"]
    if ours == theirs:
        return f"Carpool and transformers both multiply in {ours}."
    return (
        f"The precisions differ: Carpool multiplies in {ours}, and transformers in {theirs}. "
        f"To compare like with like, set dtype={theirs} and leave quantize unset."
    )


def _show_race(figures: Figures) -> None:
    race: dict[str, dict[str, Any]] = figures["race"]
    title = f"{figures['model']}: output tokens per second, with half the range of the runs"
    table = Table("", *race, title=Text(title), box=box.SIMPLE)
    for name in next(iter(race.values())):
        cells = [row[name] for row in race.values()]
        table.add_row(name, *map(_race_cell, cells))
        if name in figures["geometric_mean"]:
            table.add_row("  vs best peer", *(f"{cell['vs_best']:.2f}x" for cell in cells))
    console = Console(width=_RACE_WIDTH)
    console.print(table)
    console.print(f"Geometric mean against the best peer, over {', '.join(figures['in_mean'])}:")
    for name, mean in figures["geometric_mean"].items():
        console.print(f"  {name}, multiplying in {figures['precision'][name]}: {mean:.2f}x")


def _race_cell(cell: dict[str, Any] | None) -> str:
    if cell is None:
        return "stopped"
    if cell["runs"] == 1:
        return f"{cell['rate']:.0f}"
    return f"{cell['rate']:.0f} ±{cell['spread'] / 2:.0%}"


def _cell(column: str, value: float) -> str:
    if column.startswith("vs_"):
        return f"{value:.2f}x"
    return f"{value:.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
