"""Lists of integers on the device, where a pass uploads only what they have gained."""

from itertools import chain

import numpy as np
import torch

from carpool.plans.table_tracker import TableTracker
from carpool.platform.devices import upload


class DeviceTable:
    """A tensor with a row for each list of the last update."""

    def __init__(self, num_rows: int, width: int, device: torch.device) -> None:
        self.values = torch.empty(num_rows, width, dtype=torch.int32, device=device)
        self._tracker = TableTracker()

    def fits(self, lists: list[list[int]]) -> bool:
        num_rows, width = self.values.shape
        return len(lists) <= num_rows and max(map(len, lists)) <= width

    def update(self, lists: list[list[int]]) -> list[int]:
        """Returns each list's row."""
        # If the upload fails, the tracker must not believe that it happened.
        tracker, self._tracker = self._tracker, TableTracker()
        rows, writes = tracker.update(lists)
        if writes:
            written_rows, firsts, values = zip(*writes, strict=True)
            owner, number = spread(np.array(list(map(len, values))))
            places = (np.array(written_rows) * self.values.shape[1] + firsts)[owner] + number
            both = np.stack([places, np.fromiter(chain.from_iterable(values), np.int64)])
            index, new = upload(both, self.values.device)
            self.values.view(-1).index_copy_(0, index, new.int())
        self._tracker = tracker
        return rows


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[n]` parts of each n, returns each part's n and its number among them."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
