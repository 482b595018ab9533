"""`carpool tune`."""

import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from carpool_deploy.cli.options import (
    ColumnOption,
    EncodingOption,
    FormatOption,
    HeaderOption,
    InputArgument,
    ModelOption,
    ParamOption,
    SetOption,
    SkipLinesOption,
    TemplateOption,
    overrides_from,
    parameters_from,
)
from carpool_deploy.terminal import say, set_up_logging


def tune(
    source: InputArgument,
    model: ModelOption = None,
    settings: SetOption = None,
    parameters: ParamOption = None,
    column: ColumnOption = None,
    template: TemplateOption = None,
    kind: FormatOption = None,
    encoding: EncodingOption = None,
    header: HeaderOption = True,
    skip_lines: SkipLinesOption = 0,
    latency_ms: Annotated[float | None, typer.Option(min=1, help="The goal for p95.")] = None,
    budget: Annotated[float, typer.Option(min=1, help="Seconds of measuring.")] = 120,
    shapes: Annotated[bool, typer.Option("--shapes", help="Choose fixed shapes.")] = False,
    price: Annotated[float | None, typer.Option(min=0, help="Of this machine, per hour.")] = None,
    write: Annotated[bool, typer.Option("--write", help="Into ./serving.properties.")] = False,
    page: Annotated[Path, typer.Option("--report")] = Path("tune.html"),
    grid: Annotated[bool, typer.Option("--grid", help="Check it against a full grid.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure settings on sample inputs, and recommend some."""
    from carpool.errors import as_setup_error
    from carpool_deploy.bulk.dataset import Dataset, ReadOptions
    from carpool_deploy.bundles.bundle import Bundle
    from carpool_deploy.tuning import report
    from carpool_deploy.tuning.sample import take_sample
    from carpool_deploy.tuning.search import Search

    set_up_logging(logging.WARNING)
    opened, overrides = Bundle.open(), overrides_from(model, settings)
    chosen = opened.settings(overrides)
    shared = parameters_from(parameters)
    options = ReadOptions(column, template, kind, encoding, header, shared, skip_lines)
    sample = take_sample(Dataset(source, options))
    with closing(Search(chosen, sample, budget, latency_ms)) as search:
        best = search.run(with_shapes=shapes or bool(chosen.shapes))
        result = report.summarise(search, best, chosen, price)
        if grid:
            result["share_of_grid_best"] = share = search.grid(best.choice)
            say(f"Measured again, the choice reaches {share:.0%} of the grid's best.")
    print(json.dumps(result, indent=2) if as_json else report.settings_text(result))
    with as_setup_error("cannot write the result"):
        page.write_text(report.page(result), encoding="utf-8")
        say(f"{report.verdict(result)} The report is {page}.")
        if write:
            say(f"Wrote {report.write_settings(opened.folder, overrides, result['settings'])}")
