"""One measurement of a loaded model under a steady load."""

import statistics
import time
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from carpool.errors import SetupError
from carpool.jobs.job import Job
from carpool.protocol.routing import read_inputs
from carpool.service.service import Service

Sample = list[tuple[Any, dict[str, Any]]]


@dataclass(frozen=True)
class Load:
    """The limits and the traffic of one trial."""

    rows: int
    """The cap on a pass, and the number of callers that each keep one input open."""
    tokens: int
    seconds: float
    give_up_at: float
    in_lockstep: bool = False
    """Whether nobody sends again until everybody has been answered, as in dynamic mode."""


@dataclass(frozen=True)
class Finished:
    """What one replica finished in a trial. Each list has one entry for each input."""

    seconds: float
    prompt_tokens: list[int]
    new_tokens: list[int]
    latencies: list[float]


def measure(service: Service, sample: Sample, load: Load) -> Finished | None:
    """Runs one trial, or returns `None` if time ran out.

    A wave is one answer for each caller. The first is a warm-up, and only whole waves count.
    """
    service.engine.set_limits(load.rows, load.tokens)
    source = cycle(sample)
    running: set[Job] = set()
    done: list[tuple[Job, float]] = []
    began, failures, wave_end = 0.0, 0, load.rows
    try:
        while time.monotonic() < load.give_up_at:
            arrivals = 0 if load.in_lockstep and running else load.rows - len(running)
            for _ in range(arrivals):
                item, parameters = next(source)
                body: dict[str, object] = {"inputs": [item], "parameters": [parameters]}
                (job,) = read_inputs(body, service.settings).jobs
                service.enter(service.prepare([job]))
                running.add(job)
            service.step()
            now = time.monotonic()
            for job in [job for job in running if job.done]:
                running.remove(job)
                failures = failures + 1 if job.error else 0
                if failures >= len(sample) + load.rows:
                    raise SetupError(f"no sample input can be answered: {job.error}")
                if not job.error:
                    done.append((job, now))
            if load.in_lockstep and running:
                continue
            if not began and len(done) >= load.rows:
                began, done = now, []
            elif began and len(done) >= wave_end:
                if now - began >= load.seconds:
                    return _finished(done, now - began)
                wave_end += load.rows
        return None
    finally:
        for job in running:
            service.cancel(job)


def percentile_95(values: list[float]) -> float:
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def _finished(done: list[tuple[Job, float]], seconds: float) -> Finished:
    return Finished(
        seconds,
        prompt_tokens=[job.prompt_tokens for job, _ in done],
        new_tokens=[sum(len(answer.tokens) for answer in job.answers) for job, _ in done],
        latencies=[moment - job.arrived for job, moment in done],
    )
