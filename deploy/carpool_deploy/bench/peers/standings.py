"""The times of one workload's race, and which peers are still worth a turn."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from carpool_deploy.bench.peers.process import Entry

# A machine's speed drifts by about this factor, so a peer this close to the leader may yet win.
_DRIFT = 1.2
# A first run may take longer than that, in case it pays for something that later runs would not.
_STOP_FACTOR = 1.3
_STOP_GRACE_SECONDS = 0.5


class Standings:
    """Every contender's times on one workload.

    A peer is judged by its quickest run, or by how long it had run when it was stopped. That is
    set against the leader's median in each round, so a lucky run by the leader drops nobody for
    good.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._seconds: dict[str, list[float]] = {}
        self._stopped_after: dict[str, float] = {}

    def record(self, name: str, seconds: float) -> None:
        self._seconds.setdefault(name, []).append(seconds)

    def record_stop(self, name: str, seconds: float) -> None:
        self._stopped_after[name] = seconds

    def could_win(self, entry: Entry) -> bool:
        lower_bound = self._stopped_after.get(entry.name, 0)
        quickest = min(self._seconds.get(entry.name, []), default=lower_bound)
        return quickest <= _DRIFT * self._time_to_beat(entry)

    def time_limit(self, entry: Entry) -> float:
        """A peer that has finished once is never stopped."""
        if entry.name in self._seconds:
            return math.inf
        return _STOP_FACTOR * self._time_to_beat(entry) + _STOP_GRACE_SECONDS

    def summary(self, output_tokens: int, ours: dict[str, bool]) -> dict[str, Any]:
        """`ours` says whether each of Carpool's rows is quantized. A stopped peer gets `None`."""
        rows: dict[str, Any] = dict.fromkeys([*ours, *(entry.name for entry in self._entries)])
        for name, runs in self._seconds.items():
            median = statistics.median(runs)
            spread = (max(runs) - min(runs)) / median
            rows[name] = {"rate": output_tokens / median, "spread": spread, "runs": len(runs)}
            if name in ours:
                rivals = self._medians(with_quantized=ours[name])
                best = min(rivals, key=rivals.__getitem__)
                rows[name] |= {"best_peer": best, "vs_best": rivals[best] / median}
        return rows

    def _time_to_beat(self, entry: Entry) -> float:
        return min(self._medians(entry.is_quantized).values(), default=math.inf)

    def _medians(self, with_quantized: bool) -> dict[str, float]:
        return {
            entry.name: statistics.median(self._seconds[entry.name])
            for entry in self._entries
            if entry.name in self._seconds and (with_quantized or not entry.is_quantized)
        }
