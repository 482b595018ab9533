"""Searches one setting at a time, within a budget of seconds."""

import math
import random
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from carpool import machine
from carpool.errors import SetupError
from carpool.settings import Settings
from carpool_deploy.bulk.dataset import Dataset
from carpool_deploy.bulk.runners import chunks
from carpool_deploy.terminal import say
from carpool_deploy.tuning.delay import best_delay_ms
from carpool_deploy.tuning.replicas import Replicas
from carpool_deploy.tuning.trial import Finished, Load, Sample, percentile_95

NEARLY = 0.95
_TRIALS = 36
_FINALISTS = 3
_MOST_REPLICAS = 8
_MOST_ROWS = 256
_SAMPLE_ROWS, _SAMPLE_BYTES = 2000, 256 * machine.MIB


class Choice(NamedTuple):
    """In order of what makes one smaller than another."""

    replicas: int
    rows: int
    tokens: int
    shapes: str = ""


@dataclass
class Point:
    choice: Choice
    runs: list[list[Finished]] = field(default_factory=list)
    inputs_per_s: float = 0
    new_tokens_per_s: float = 0
    p95_ms: float = 0


def take_sample(dataset: Dataset) -> Sample:
    """Shuffled, because a file is often sorted and a short trial reads only the start."""
    asks = islice((ask for ask in dataset.asks() if not ask.error), _SAMPLE_ROWS)
    sample = [
        (ask.input, ask.parameters or {})
        for ask in next(chunks(asks, _SAMPLE_ROWS, _SAMPLE_BYTES), [])
    ]
    if not sample:
        raise SetupError(f"no row of {dataset.place} can be used: {next(dataset.asks()).error}")
    random.Random(0).shuffle(sample)
    return sample


class Search:
    def __init__(
        self, settings: Settings, sample: Sample, budget: float, goal_ms: float | None
    ) -> None:
        # The sample is sent over and over, and must not be found in the cache.
        self._settings = replace(settings, prefix_caching=False)
        self._sample, self._goal_ms = sample, goal_ms
        self._slice = budget / _TRIALS
        self._budget = budget
        self._ends_at = math.inf
        self._is_dynamic = settings.batch_size > 1
        self._copies: Replicas | None = None
        self._layout: tuple[int, str] | None = None
        self.points: dict[Choice, Point] = {}
        self._caps: list[int] = []
        self._budgets: list[int] = []
        self._counts = [1]

    def run(self, with_shapes: bool) -> Point:
        """The smallest choice that meets the goal with nearly the top throughput."""
        default_tokens = self._begin()
        self._climb(Choice(1, rows, default_tokens) for rows in self._caps)
        if not self.points:
            raise SetupError("not even one input finished in time; raise --budget")
        top = self.fastest().choice
        for tokens in self._budgets:
            self._try(top._replace(tokens=tokens), once=True)
        if with_shapes:
            return self._among_shapes(self.recommended().choice)
        self._confirm()
        top = self.fastest().choice
        for count in self._counts[1:]:
            caps = [rows for rows in self._caps if top.rows // (4 * count) <= rows <= top.rows]
            self._climb(top._replace(replicas=count, rows=rows) for rows in caps)
            self._confirm()
        return self.recommended()

    def grid(self, chosen: Choice) -> float:
        """Measures every combination afresh, and returns the choice's share of the best."""
        self._ends_at, self.points = math.inf, {}
        for count in self._counts:
            for choice in (Choice(count, r, t) for r in self._caps for t in self._budgets):
                self._try(choice)
        best = self.fastest().choice
        for choice in {best, chosen}:  # The best of many is partly luck, so both run again.
            self.points.pop(choice, None)
            for _ in range(_FINALISTS):
                self._try(choice)
        return self.points[chosen].inputs_per_s / self.points[best].inputs_per_s

    def settings_for(self, choice: Choice) -> dict[str, str]:
        """As keys of `serving.properties`."""
        chosen: dict[str, object] = {"option.max_batch_inputs": choice.rows}
        chosen |= {"option.max_batch_tokens": choice.tokens}
        chosen |= {"minWorkers": choice.replicas, "maxWorkers": choice.replicas}
        if choice.shapes:
            chosen["option.shapes"] = choice.shapes
        if self._is_dynamic:
            alike = [p for p in self.points.values() if p.choice.replicas == choice.replicas]
            alike.sort(key=lambda point: point.choice == choice)
            seconds = {
                p.choice.rows: p.choice.rows * choice.replicas / p.inputs_per_s for p in alike
            }
            size = max(2, choice.rows)  # 1 would mean rolling mode.
            chosen |= {"option.rolling_batch": "disable", "batch_size": size}
            chosen["max_batch_delay"] = best_delay_ms(seconds, size)
        return {key: str(value) for key, value in chosen.items()}

    def fastest(self, points: Iterable[Point] | None = None) -> Point:
        points = list(points or self.points.values())
        timely = [point for point in points if self.is_timely(point)]
        if not timely:
            return min(points, key=lambda point: point.p95_ms)
        return max(timely, key=lambda point: point.inputs_per_s)

    def recommended(self, points: Iterable[Point] | None = None) -> Point:
        points = list(points or self.points.values())
        top = self.fastest(points)
        near = [
            p for p in points if self.is_timely(p) and p.inputs_per_s >= NEARLY * top.inputs_per_s
        ]
        return min(near or [top], key=lambda point: (len(point.choice.shapes), point.choice))

    def is_timely(self, point: Point) -> bool:
        return not self._goal_ms or point.p95_ms <= self._goal_ms

    def close(self) -> None:
        if self._copies:
            self._copies.__exit__()
        self._copies = self._layout = None

    def _begin(self) -> int:
        """Loading is not charged to the budget. Returns the default token budget."""
        own = self._settings
        self._settings = replace(own, max_batch_inputs=_MOST_ROWS, max_batch_tokens=None)
        free = machine.free_memory()
        copies = self._load(1, "")
        self._caps = [2**power for power in range(copies.rows.bit_length())]
        self._budgets = [copies.tokens // part for part in (8, 4, 2, 1)]
        if not copies.on_gpu and own.tensor_parallel_degree == 1:
            room = free // max(1, 2 * (free - machine.free_memory()))
            most = min(machine.cores(), room, _MOST_REPLICAS)
            self._counts = [2**power for power in range(max(1, most).bit_length())]
        self._ends_at = time.monotonic() + self._budget
        return copies.tokens

    def _load(self, count: int, shapes: str) -> Replicas:
        if not self._copies or self._layout != (count, shapes):
            self.close()
            began, settings = time.monotonic(), self._settings
            threads = (settings.threads or machine.cores()) // count or 1
            settings = replace(settings, threads=threads, shapes=shapes or None)
            self._copies, self._layout = Replicas(settings, count, self._sample), (count, shapes)
            self._ends_at += time.monotonic() - began
        return self._copies

    def _climb(self, choices: Iterable[Choice]) -> None:
        """Stops when the goal is missed, or two doublings in a row gain nothing."""
        rates: list[float] = []
        stop_at = time.monotonic() + (self._ends_at - time.monotonic()) / 2
        for choice in choices:
            if not (point := self._try(choice, once=True)) or not self.is_timely(point):
                return
            rates.append(point.inputs_per_s)
            has_levelled = len(rates) > 2 and NEARLY * max(rates[-2:]) < max(rates[:-2])
            if has_levelled or time.monotonic() > stop_at:
                return

    def _confirm(self) -> None:
        """The leaders run again, since one short trial can flatter."""
        loaded = [
            p for p in self.points.values() if (p.choice.replicas, p.choice.shapes) == self._layout
        ]
        leaders = sorted(filter(self.is_timely, loaded), key=lambda point: -point.inputs_per_s)
        if leaders:
            for choice in {p.choice for p in (*leaders[:_FINALISTS], self.recommended(loaded))}:
                self._try(choice)

    def _among_shapes(self, best: Choice) -> Point:
        lengths = sorted(n for _, n in self._token_counts())
        cuts = [-(-lengths[int(share * (len(lengths) - 1))] // 16) * 16 for share in (0.5, 0.9, 1)]
        found = []
        for sizes, chosen in (
            ({1, best.rows}, cuts[2:]),
            ({1, best.rows // 4 or 1, best.rows}, cuts),
        ):
            shapes = "x".join(",".join(map(str, sorted({*part}))) for part in (sizes, chosen))
            tokens = max(best.tokens, best.rows * cuts[-1])
            found.append(self._try(best._replace(tokens=tokens, shapes=shapes.removesuffix("x0"))))
        if not any(found):
            raise SetupError("no time was left for fixed shapes; raise --budget")
        return self.recommended(filter(None, found))

    def _try(self, choice: Choice, once: bool = False) -> Point | None:
        if once and choice in self.points:
            return self.points[choice]
        if time.monotonic() >= self._ends_at:
            return None
        copies = self._load(choice.replicas, choice.shapes)
        load = Load(choice.rows, choice.tokens, self._slice, self._ends_at, self._is_dynamic)
        if not (results := copies.measure(load)):
            return None
        point = self.points.setdefault(choice, Point(choice))
        point.runs.append(results)
        self._score()
        name = f"{choice.replicas} x {choice.rows} rows, {choice.shapes or choice.tokens} tokens"
        say(f"{name}: {point.inputs_per_s:,.1f} inputs/s, p95 {point.p95_ms:,.0f} ms")
        return point

    def _token_counts(self) -> list[tuple[int, int]]:
        runs = (each for point in self.points.values() for run in point.runs for each in run)
        return [
            pair for run in runs for pair in zip(run.new_tokens, run.prompt_tokens, strict=True)
        ]

    def _score(self) -> None:
        """Trials reach different inputs of the sample, so they are compared by tokens done."""
        counts = self._token_counts()
        mean_new = statistics.fmean(new for new, _ in counts)
        mean_work = statistics.fmean(map(sum, counts)) or 1
        for point in self.points.values():
            rates = [
                sum(
                    (sum(r.prompt_tokens + r.new_tokens) or len(r.latencies)) / r.seconds
                    for r in run
                )
                for run in point.runs
            ]
            point.inputs_per_s = statistics.mean(rates) / mean_work
            point.new_tokens_per_s = point.inputs_per_s * mean_new
            latencies = [each for run in point.runs for copy in run for each in copy.latencies]
            point.p95_ms = percentile_95(latencies) * 1000
