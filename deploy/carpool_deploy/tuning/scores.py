"""What each choice of settings has achieved, and which is the one to recommend."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from carpool_deploy.tuning.trial import Finished, percentile_95

_NEAR_TOP_SHARE = 0.95


class Choice(NamedTuple):
    """One combination of settings. Its fields are in the order that ranks choices by size."""

    replicas: int
    rows: int
    tokens: int
    shapes: str = ""


@dataclass
class Point:
    """A choice's throughput and latency over all its trials."""

    choice: Choice
    runs: list[list[Finished]] = field(default_factory=list)
    """Each run has one entry for each replica."""
    inputs_per_s: float = 0
    new_tokens_per_s: float = 0
    p95_ms: float = 0

    @property
    def wave_seconds(self) -> float:
        """How long it takes to answer every caller once."""
        return self.choice.rows * self.choice.replicas / self.inputs_per_s


class Scores:
    """Every point measured so far, and the latency goal by which they are judged."""

    def __init__(self, goal_ms: float | None) -> None:
        self.goal_ms = goal_ms
        self.points: dict[Choice, Point] = {}
        self.prompt_tokens: list[int] = []
        self._new_tokens = 0

    def record(self, choice: Choice, run: list[Finished]) -> Point:
        """Trials reach different inputs of the sample, so they are compared by tokens done."""
        point = self.points.setdefault(choice, Point(choice))
        point.runs.append(run)
        latencies = [
            latency for trial in point.runs for copy in trial for latency in copy.latencies
        ]
        point.p95_ms = percentile_95(latencies) * 1000
        for copy in run:
            self.prompt_tokens += copy.prompt_tokens
            self._new_tokens += sum(copy.new_tokens)
        mean_new = self._new_tokens / len(self.prompt_tokens)
        mean_work = statistics.fmean(self.prompt_tokens) + mean_new or 1
        for each in self.points.values():
            each.inputs_per_s = statistics.fmean(map(_work_per_second, each.runs)) / mean_work
            each.new_tokens_per_s = each.inputs_per_s * mean_new
        return point

    def is_timely(self, point: Point) -> bool:
        return not self.goal_ms or point.p95_ms <= self.goal_ms

    def fastest(self, among: Iterable[Point] | None = None) -> Point:
        points = list(among or self.points.values())
        if timely := list(filter(self.is_timely, points)):
            return max(timely, key=lambda point: point.inputs_per_s)
        return min(points, key=lambda point: point.p95_ms)

    def recommended(self, among: Iterable[Point] | None = None) -> Point:
        """The smallest choice that meets the goal with nearly the top throughput."""
        points = list(among or self.points.values())
        top = self.fastest(points)
        enough = _NEAR_TOP_SHARE * top.inputs_per_s
        near = [point for point in points if self.is_timely(point) and point.inputs_per_s >= enough]
        return min(near or [top], key=lambda point: (len(point.choice.shapes), point.choice))


def _work_per_second(run: list[Finished]) -> float:
    """Work is counted in tokens, or in inputs for a task that has no tokens."""
    return sum(
        (sum(copy.prompt_tokens + copy.new_tokens) or len(copy.latencies)) / copy.seconds
        for copy in run
    )
