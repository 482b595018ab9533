import pytest

from carpool.service.pacing import MAX_STEPS_PER_CALL, Pacer


class Device:
    """A service whose passes take `seconds` on a device, and a clock that only it moves."""

    def __init__(self, seconds, is_overlapped, passes_left):
        self.seconds, self.is_overlapped, self.has_work = seconds, is_overlapped, passes_left
        self.now = self.overlapped_seconds = self.steps = self._done_at = 0

    def step(self):
        self.now = max(self.now, self._done_at)
        self._done_at = self.now + self.seconds
        self.overlapped_seconds += self.seconds * self.is_overlapped
        self.steps, self.has_work = self.steps + 1, self.has_work - 1


@pytest.mark.parametrize(
    ("round_trip", "is_overlapped", "passes_left", "steps"),
    [
        (5, True, 99, 1),
        (20, True, 99, 1),
        (22, True, 99, 2),
        (500, True, 99, MAX_STEPS_PER_CALL),
        (500, True, 2, 2),
        (500, False, 99, 1),
    ],
)
def test_steps_share_a_call_only_while_the_device_would_wait(
    round_trip, is_overlapped, passes_left, steps
):
    device = Device(20, is_overlapped, passes_left + 1)
    device.step()
    pacer = Pacer(device, lambda: device.now)
    device.now += round_trip
    pacer.run_steps()
    assert device.steps - 1 == steps
