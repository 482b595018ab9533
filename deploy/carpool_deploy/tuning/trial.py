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
    rows: int
    """The cap on a pass, and the number of callers that each keep one input open."""
    tokens: int
    seconds: float
    give_up_at: float
    in_lockstep: bool = False
    """As in dynamic mode: nobody sends again until everybody has been answered."""


@dataclass(frozen=True)
class Finished:
    seconds: float
    prompt_tokens: list[int]
    new_tokens: list[int]
    latencies: list[float]


def measure(service: Service, sample: Sample, load: Load) -> Finished | None:
    """The first wave only fills the pipe, and whole waves are counted. `None` if time ran out."""
    service.engine.set_limits(load.rows, load.tokens)
    source, running = cycle(sample), set[Job]()
    done: list[tuple[Job, float]] = []
    began, failures, wave_end = 0.0, 0, load.rows
    try:
        while time.monotonic() < load.give_up_at:
            for _ in range(0 if load.in_lockstep and running else load.rows - len(running)):
                item, parameters = next(source)
                body: dict[str, object] = {"inputs": [item], "parameters": [parameters]}
                (job,) = read_inputs(body, service.settings).jobs
                service.submit([job], bounded=False)
                running.add(job)
            service.step()
            now = time.monotonic()
            for job in [job for job in running if job.done]:
                running.remove(job)
                failures = failures + 1 if job.error else 0
                if failures >= len(sample) + load.rows:
                    raise SetupError(f"no sample input can be answered: {job.error}")
                done += [] if job.error else [(job, now)]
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
    return statistics.quantiles(values, n=20, method="inclusive")[-1] if values[1:] else values[0]


def _finished(done: list[tuple[Job, float]], seconds: float) -> Finished:
    return Finished(
        seconds,
        prompt_tokens=[job.prompt_tokens for job, _ in done],
        new_tokens=[sum(len(answer.tokens) for answer in job.answers) for job, _ in done],
        latencies=[moment - job.arrived for job, moment in done],
    )
