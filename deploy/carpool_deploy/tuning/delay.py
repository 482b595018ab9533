"""Chooses dynamic mode's delay by replaying arrivals against the measured batch times."""

import random
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from carpool_deploy.tuning.trial import percentile_95

_DELAYS_MS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_SHARE_OF_CAPACITY = 0.7
_ARRIVALS = 4000


def best_delay_ms(batch_seconds: dict[int, float], size: int) -> int:
    """The shortest delay whose 95th percentile of latency is within 5% of the best."""
    sizes = sorted(batch_seconds)
    seconds = np.interp(range(size + 1), sizes, [batch_seconds[n] for n in sizes]).tolist()
    gap = random.Random(0).expovariate
    rate = _SHARE_OF_CAPACITY * size / seconds[size]
    arrivals = list(accumulate(gap(rate) for _ in range(_ARRIVALS)))
    p95 = {delay: _replay(arrivals, seconds, delay / 1000) for delay in _DELAYS_MS}
    return next(delay for delay in _DELAYS_MS if p95[delay] <= 1.05 * min(p95.values()))


def _replay(arrivals: list[float], seconds: list[float], delay: float) -> float:
    """DJL takes the first request, and then waits up to the delay for the batch to fill."""
    latencies: list[float] = []
    free_at, size = 0.0, len(seconds) - 1
    while (first := len(latencies)) < len(arrivals):
        taken = max(free_at, arrivals[first])
        end = min(first + size, bisect_right(arrivals, taken + delay))
        start = max(taken, arrivals[end - 1]) if end - first == size else taken + delay
        free_at = start + seconds[end - first]
        latencies += [free_at - arrived for arrived in arrivals[first:end]]
    return percentile_95(latencies)
