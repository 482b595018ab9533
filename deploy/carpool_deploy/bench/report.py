"""Prints a benchmark's figures as a table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Figures = dict[str, Any]


def show(figures: Figures) -> None:
    (_show_race if "race" in figures else _show_table)(figures)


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
    if "three_prompts_vs_one" in figures:
        console.print(f"Three prompts take {figures['three_prompts_vs_one']:.2f}x the time of one.")
    if "run_vs_engine" in figures:
        console.print(f"A run goes at {figures['run_vs_engine']:.2f}x the engine's own rate.")


def _show_race(figures: Figures) -> None:
    race: dict[str, dict[str, Any]] = figures["race"]
    title = f"{figures['model']}: output tokens per second, with half the range of the runs"
    table = Table("", *race, title=Text(title), box=box.SIMPLE)
    for name in next(iter(race.values())):
        cells = [row[name] for row in race.values()]
        rates = (f"{c['rate']:.0f} ±{c['spread'] / 2:.0%}" if c else "stopped" for c in cells)
        table.add_row(name, *rates)
        if name in figures["limits"]:
            table.add_row("  vs best peer", *(f"{cell['vs_best']:.2f}x" for cell in cells))
            table.add_row("  of the limit", *(f"{cell['share_of_limit']:.0%}" for cell in cells))
    console = Console()
    console.print(table)
    for name, limits in figures["limits"].items():
        console.print(
            f"{name}: geometric mean {figures['geometric_mean'][name]:.2f}x; limits "
            f"{limits['bandwidth'] / 1e9:.0f} GB/s and {limits['arithmetic'] / 1e9:.0f} GFLOP/s"
        )


def _cell(column: str, value: float) -> str:
    if column.startswith("vs_"):
        return f"{value:.2f}x"
    return f"{value:.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
