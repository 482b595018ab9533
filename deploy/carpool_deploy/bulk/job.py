"""One run, from where the last one stopped to the finished output."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from carpool.errors import CarpoolError, SetupError
from carpool_deploy.bulk.dataset import Dataset
from carpool_deploy.bulk.journal import State
from carpool_deploy.bulk.output import Output
from carpool_deploy.bulk.runners import Runner
from carpool_deploy.bulk.writers import is_error
from carpool_deploy.terminal import escape_control_chars, say

_ERRORS_SHOWN = 5
_LOG_SECONDS, _BAR_SECONDS = 10, 0.2
_CONTINUE = "the same command continues from there"


def run(dataset: Dataset, location: str, runner: Runner, overwrite: bool = False) -> State:
    output = Output(location, dataset)
    reading = asdict(dataset.reading)
    job: dict[str, Any] = {"input": dataset.version, "parameters": reading.pop("parameters")}
    job |= {"way of reading the input": reading, "model": runner.identity()}
    try:
        with output.claimed():
            state = output.earlier_state(job, overwrite)
            if state.published:
                say(f"{output.place} is already complete.")
            else:
                state = _fill(output, state, dataset, runner)
                output.publish(state)
    except OSError as error:
        cause = error.strerror or error
        raise SetupError(f"cannot write {output.place}: {cause}; {_CONTINUE}") from None
    failures = f"; {state.failed:,} failed, and have an error record" if state.failed else ""
    say(f"{state.rows:,} rows in {output.place}{failures}.")
    return state


def _fill(output: Output, state: State, dataset: Dataset, runner: Runner) -> State:
    if state.rows == dataset.count:
        return state
    if state.rows:
        say(f"Continuing after row {state.rows:,} of {dataset.count:,}.")
    done, failed = state.rows, 0
    answers = runner.answers(dataset, done)
    try:
        with output.appending(state) as journal, closing(answers), _progress(done, dataset) as show:
            for record, result in answers:
                journal.append(output.writer.encode(record, result), failed=is_error(result))
                done, failed = done + 1, failed + is_error(result)
                if is_error(result) and failed <= _ERRORS_SHOWN:
                    say(f"Line {record.line}: {escape_control_chars(result['error'])}")
                show(done)
    except (KeyboardInterrupt, CarpoolError):
        if done:
            say(f"Stopped after row {done:,}; {_CONTINUE}.")
        raise
    if done != dataset.count:
        raise SetupError(f"{dataset.place} changed during the run; run again with --overwrite")
    return journal.state


@contextmanager
def _progress(before: int, dataset: Dataset) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    is_terminal, total = sys.stderr.isatty(), dataset.count
    columns = BarColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("starting", total=total, completed=before)
    began = shown = 0.0

    def show(done: int) -> None:
        nonlocal began, shown
        now = time.monotonic()
        if not began:  # Loading the model is no part of the rate.
            began = shown = now
        elif now - shown >= (_BAR_SECONDS if is_terminal else _LOG_SECONDS):
            shown, rate = now, (done - before) / (now - began)
            left = timedelta(seconds=round((total - done) / rate))
            text = f"{done:,} of {total:,} rows, {rate:,.1f} a second, {left} left"
            if is_terminal:
                bar.update(task, completed=done, description=text)
            else:
                say(text)

    with bar if is_terminal else nullcontext():
        yield show
