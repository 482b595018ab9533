"""The sequences that wait for a slot."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Generic, Protocol, TypeVar


class _OfARequest(Protocol):
    """Whatever can wait: a sequence of Carpool's engine, or a row for vLLM."""

    @property
    def request_id(self) -> int: ...


Waiter = TypeVar("Waiter", bound=_OfARequest)


class WaitingQueue(Generic[Waiter]):
    """A first-in, first-out queue for each request. The requests take turns."""

    def __init__(self) -> None:
        self._queues: OrderedDict[int, OrderedDict[Waiter, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Waiter]:
        for queue in self._queues.values():
            yield from queue

    def append(self, sequence: Waiter) -> None:
        self._queues.setdefault(sequence.request_id, OrderedDict())[sequence] = None

    def prepend(self, sequence: Waiter) -> None:
        is_only_one = sequence.request_id not in self._queues
        self.append(sequence)
        self._queues[sequence.request_id].move_to_end(sequence, last=False)
        if is_only_one:
            self._queues.move_to_end(sequence.request_id, last=False)

    def remove(self, sequence: Waiter) -> None:
        queue = self._queues[sequence.request_id]
        del queue[sequence]
        if not queue:
            del self._queues[sequence.request_id]

    def end_turn(self, request_id: int) -> None:
        if request_id in self._queues:
            self._queues.move_to_end(request_id)

    def heads(self, slots_held: Mapping[int, int]) -> Iterator[Waiter]:
        """Yields each request's oldest sequence, starting with the requests that hold least.

        Few requests hold any slots, so the first one costs the same however many are waiting.
        """
        holders = []
        for request_id, queue in self._queues.items():
            if request_id in slots_held:
                holders.append(request_id)
            else:
                yield next(iter(queue))
        for request_id in sorted(holders, key=slots_held.__getitem__):
            yield next(iter(self._queues[request_id]))
