"""A pass takes `fixed + per_token * tokens` seconds, with both numbers fitted as passes run."""

import math

_DECAY = 0.95  # A pass keeps this share of its weight each time another is measured.
# Passes whose sizes differ by less than this share cannot tell the two numbers apart.
_LEAST_SPREAD = 0.1
_UNKNOWN_OVERHEAD_TOKENS = 32


class CostModel:
    """A least-squares line through the sizes and times of recent passes."""

    def __init__(self) -> None:
        self.fixed = 0.0
        self.per_token = 0.0
        self._overhead: float | None = None
        # These are weighted sums of 1, tokens, seconds, tokens squared, and tokens times seconds.
        self._sums: tuple[float, ...] = (0.0,) * 5
        self._largest = 0

    def observe(self, tokens: int, seconds: float) -> None:
        terms = (1, tokens, seconds, tokens**2, tokens * seconds)
        self._sums = tuple(_DECAY * old + new for old, new in zip(self._sums, terms, strict=True))
        self._largest = max(self._largest, tokens)
        _, size, time, size_squared, product = (total / self._sums[0] for total in self._sums)
        variance = size_squared - size**2
        if variance > (_LEAST_SPREAD * size) ** 2 and product > size * time:
            slope = (product - size * time) / variance
            self._overhead = max(0.0, time / slope - size)
        # With passes all alike, the last ratio of the two stands and only the speed is updated.
        self.per_token = time / (size + (self._overhead or 0))
        self.fixed = self.per_token * (self._overhead or 0)

    @property
    def overhead_tokens(self) -> float:
        """How many tokens cost as much as one more pass, and so how much padding is worth it."""
        return _UNKNOWN_OVERHEAD_TOKENS if self._overhead is None else self._overhead

    def tokens_within(self, latency_seconds: float) -> float:
        """An arriving input waits for one pass and runs in the next, so each may take half."""
        if not self.per_token:
            return math.inf
        fitting = (latency_seconds / 2 - self.fixed) / self.per_token
        # If the goal is out of reach, tiny passes would only grow the queue. And until the
        # overhead is known, a larger pass is the way to learn it.
        return max(fitting, 2 * self._largest if self._overhead is None else self._overhead)

    def gauges(self) -> dict[str, float]:
        return {"pass_fixed_seconds": self.fixed, "pass_seconds_per_token": self.per_token}
