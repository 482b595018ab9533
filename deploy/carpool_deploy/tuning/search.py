"""Searches coarsely over replicas and batch caps, then closely around the best."""

import math
import time
from dataclasses import replace
from itertools import product

from carpool.errors import SetupError
from carpool.platform import resources
from carpool.settings import Settings
from carpool_deploy.terminal import say
from carpool_deploy.tuning.delay import best_delay_ms
from carpool_deploy.tuning.replicas import Replicas
from carpool_deploy.tuning.scores import Choice, Point, Scores
from carpool_deploy.tuning.trial import Load, Sample

_TRIALS_PER_STAGE = 14  # Each number of replicas is a stage, and so is the close search.
_COARSE_SHARE = 0.55
_COARSE_STEP = 4
_RUNS_TO_CONFIRM = 3
_MOST_REPLICAS = 8
_MOST_ROWS = 256
_SHAPE_STEP = 16


class Search:
    """A search for the best batch settings, within a budget of seconds."""

    def __init__(
        self, settings: Settings, sample: Sample, budget: float, goal_ms: float | None
    ) -> None:
        fixed_tokens = settings.max_batch_tokens if settings.backend == "vllm" else None
        # The sample is sent over and over, and must not be found in the cache.
        self._settings = replace(
            settings,
            prefix_caching=False,
            max_batch_inputs=_MOST_ROWS,
            max_batch_tokens=fixed_tokens,
        )
        self._sample, self._budget = sample, budget
        self._is_dynamic = settings.batch_size > 1
        self.scores = Scores(goal_ms)
        self._copies: Replicas | None = None
        self._layout: tuple[int, str] | None = None
        self._seconds_left = budget
        self._trial_seconds = 0.0
        self._replica_counts = [1]
        self._batch_caps: list[int] = []
        self._token_budgets: list[int] = []

    def run(self, with_shapes: bool) -> Point:
        self._find_candidates(may_replicate=not with_shapes)
        for count in self._replica_counts:
            self._grow_batches(count, _COARSE_SHARE * self._budget / len(self._replica_counts))
        if not self.scores.points:
            raise SetupError("not even one input finished in time; raise --budget")
        if with_shapes:
            return self._search_shapes(self.scores.recommended().choice)
        top = self.scores.fastest().choice
        for tokens in self._token_budgets[:-1]:
            if self._seconds_left > (1 - _COARSE_SHARE) * self._budget / 2:
                self._try(top._replace(tokens=tokens))
        while (choice := self._next_to_try()) and self._try(choice):
            pass
        return self.scores.recommended()

    def grid(self, chosen: Choice) -> float:
        """Measures every combination afresh, and returns the choice's share of the best."""
        self._seconds_left, self.scores = math.inf, Scores(self.scores.goal_ms)
        for combination in product(self._replica_counts, self._batch_caps, self._token_budgets):
            self._try(Choice(*combination, chosen.shapes))
        best, points = self.scores.fastest().choice, self.scores.points
        points.clear()  # The best of many is partly luck, so both run again, in turns.
        for _ in range(_RUNS_TO_CONFIRM):
            for choice in {best, chosen}:
                self._try(choice)
        return points[chosen].inputs_per_s / points[best].inputs_per_s

    def settings_for(self, choice: Choice) -> dict[str, str]:
        """The choice as keys and values of `serving.properties`."""
        chosen: dict[str, object] = {"option.max_batch_inputs": choice.rows}
        chosen |= {"option.max_batch_tokens": choice.tokens}
        chosen |= {"minWorkers": choice.replicas, "maxWorkers": choice.replicas}
        if choice.shapes:
            chosen["option.shapes"] = choice.shapes
        if self._is_dynamic:
            points = self.scores.points
            alike = [points[other] for other in points if other.replicas == choice.replicas]
            seconds = {point.choice.rows: point.wave_seconds for point in [*alike, points[choice]]}
            size = max(2, choice.rows)  # A size of 1 would mean rolling mode.
            chosen |= {"option.rolling_batch": "disable", "batch_size": size}
            chosen["max_batch_delay"] = best_delay_ms(seconds, size)
        return {key: str(value) for key, value in chosen.items()}

    def close(self) -> None:
        if self._copies:
            self._copies.close()
        self._copies = self._layout = None

    def _find_candidates(self, may_replicate: bool) -> None:
        """Loads one copy, to learn what there is to choose from."""
        free = resources.free_memory()
        loaded = self._load(1, "").loaded
        self._batch_caps = _powers_of_two(loaded.rows)
        # vLLM's token budget is fixed at load, which takes minutes.
        parts = (1,) if loaded.on_vllm else (8, 4, 2, 1)
        self._token_budgets = [loaded.tokens // part for part in parts]
        takes_the_machine = loaded.on_gpu or loaded.on_vllm
        if may_replicate and not takes_the_machine and self._settings.tensor_parallel_degree == 1:
            room = free // max(1, 2 * (free - resources.free_memory()))
            self._replica_counts = _powers_of_two(
                max(1, min(resources.cores(), room, _MOST_REPLICAS))
            )
        self._trial_seconds = self._budget / _TRIALS_PER_STAGE / (len(self._replica_counts) + 1)

    def _grow_batches(self, count: int, seconds: float) -> None:
        """Tries ever larger batches, until one misses the goal or would not fit in the time."""
        reserve = self._seconds_left - seconds
        point = self._try(Choice(count, 1, self._token_budgets[-1]))
        while point and self.scores.is_timely(point):
            rows = point.choice.rows
            most_waves = (self._seconds_left - reserve) / point.wave_seconds
            # A trial takes two waves. Batching shortens them, so one is counted.
            larger = [n for n in self._batch_caps if 1 < n / rows <= min(_COARSE_STEP, most_waves)]
            if not larger:
                return
            point = self._try(point.choice._replace(rows=larger[-1]))
            if point and len(larger) > 1 and not self.scores.is_timely(point):
                self._try(point.choice._replace(rows=larger[0]))

    def _next_to_try(self) -> Choice | None:
        """A leader whose one short trial may have flattered it, or an untried neighbour."""
        points = self.scores.points
        top, small = self.scores.fastest().choice, self.scores.recommended().choice
        neighbours = top._replace(rows=2 * top.rows), small._replace(rows=small.rows // 2)
        wanted = [(top, 2), (small, 2), *((n, 1) for n in neighbours if n.rows in self._batch_caps)]
        wanted += [(small, _RUNS_TO_CONFIRM), (top, _RUNS_TO_CONFIRM)]
        for choice, runs in wanted:
            if choice not in points or len(points[choice].runs) < runs:
                return choice
        return None

    def _search_shapes(self, flexible: Choice) -> Point:
        """Grows the batches again, since a fixed shape also computes its padding."""
        lengths = sorted(self.scores.prompt_tokens)
        cuts = [
            math.ceil(lengths[int(share * (len(lengths) - 1))] / _SHAPE_STEP) * _SHAPE_STEP
            for share in (0.5, 0.9, 1)
        ]
        sizes = [1]
        found: list[Point] = []
        while not found or sizes[-1] < flexible.rows:
            sizes.append(min(_COARSE_STEP * sizes[-1], flexible.rows))
            if not (point := self._try(_with_shapes(flexible, sizes, cuts))):
                break
            found.append(point)
            if self.scores.recommended(found) is not point:
                break
        if not found:
            raise SetupError("no time was left for fixed shapes; raise --budget")
        best = self.scores.recommended(found).choice
        fewest = _with_shapes(flexible, [1, best.rows], cuts[-1:])
        if fewest != best and (point := self._try(fewest)):
            found.append(point)
        return self.scores.recommended(found)

    def _try(self, choice: Choice) -> Point | None:
        """Runs one trial, or returns `None` if time ran out. Loading is not counted."""
        if self._seconds_left <= 0:
            return None
        copies = self._load(choice.replicas, choice.shapes)
        began = time.monotonic()
        give_up_at = began + self._seconds_left
        run = copies.measure(
            Load(choice.rows, choice.tokens, self._trial_seconds, give_up_at, self._is_dynamic)
        )
        self._seconds_left = give_up_at - time.monotonic()
        if not run:
            return None
        point = self.scores.record(choice, run)
        name = f"{choice.replicas} x {choice.rows} rows, {choice.shapes or choice.tokens} tokens"
        say(f"{name}: {point.inputs_per_s:,.1f} inputs/s, p95 {point.p95_ms:,.0f} ms")
        return point

    def _load(self, count: int, shapes: str) -> Replicas:
        if not self._copies or self._layout != (count, shapes):
            self.close()
            threads = (self._settings.threads or resources.cores()) // count or 1
            settings = replace(self._settings, threads=threads, shapes=shapes or None)
            self._copies, self._layout = Replicas(settings, count, self._sample), (count, shapes)
        return self._copies


def _with_shapes(choice: Choice, sizes: list[int], lengths: list[int]) -> Choice:
    shapes = "x".join(",".join(map(str, sorted({*each}))) for each in (sizes, lengths))
    tokens = max(choice.tokens, sizes[-1] * lengths[-1])
    return choice._replace(rows=sizes[-1], tokens=tokens, shapes=shapes.removesuffix("x0"))


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]
