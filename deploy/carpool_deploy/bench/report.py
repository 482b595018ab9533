"""Prints a benchmark's figures as a table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Figures = dict[str, Any]


def show(figures: Figures) -> None:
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


def _cell(column: str, value: float) -> str:
    if column.startswith("vs_"):
        return f"{value:.2f}x"
    return f"{value:.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"
