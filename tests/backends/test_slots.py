from collections import Counter
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from carpool.backends.vllm.slots import Slots


@dataclass(eq=False)
class Row:
    request_id: int


def start(slots, *request_ids):
    for request_id in request_ids:
        slots.add(Row(request_id))
    return dict(slots.start())


def test_a_list_leaves_a_slot_for_a_newcomer_who_goes_first_in_vllm():
    slots = Slots(16)
    first, *others = start(slots, *[1] * 40).values()
    (newcomer,) = start(slots, 2).values()
    assert len(others) == 14
    assert first < newcomer <= min(others)


def test_requests_share_the_slots_evenly():
    started = start(Slots(32), *[1] * 100, *[2] * 100, *[3] * 4)
    assert Counter(row.request_id for row in started) == {1: 13, 2: 13, 3: 4}


@given(st.integers(1, 40), st.lists(st.integers(0, 5), max_size=80), st.randoms())
def test_every_row_starts_once_and_within_the_limit(max_rows, request_ids, chance):
    slots = Slots(max_rows)
    running, finished = list(start(slots, *request_ids)), []
    while running:
        assert slots.num_started == len(running) <= max_rows
        finished.append(running.pop(chance.randrange(len(running))))
        assert slots.remove(finished[-1])
        running += start(slots)
    assert sorted(row.request_id for row in set(finished)) == sorted(request_ids)
