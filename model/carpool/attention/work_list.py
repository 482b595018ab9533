"""Cuts a pass's attention into items of work for the Triton kernel.

An item is a few neighbouring tokens of one span, and a range of the splits of their context:
(first token, tokens, first position, row of the block table, first split, end split, partial).
With a partial of -1, it has the whole context and writes the output. Otherwise it has one split
and writes that partial result, and a merge of (token, first partial, end partial) finishes it.
"""

import numpy as np
from numpy.typing import NDArray

from carpool.attention.batch import PackedBatch
from carpool.attention.device_table import spread

SPLIT = 512
"""The keys in a split. Changing it changes the last bits of answers."""
# More rows than this keep a GPU busy unsplit. So only the longest contexts are split.
MAX_MERGES = 32
MAX_PARTIALS = 512

_ITEM_FIELDS, _MERGE_FIELDS = 7, 3
MERGES_START = 2
ITEMS_START = MERGES_START + MAX_MERGES * _MERGE_FIELDS

Integers = NDArray[np.int64]


def max_length(num_tokens: int) -> int:
    """The most numbers in the work list of a pass of this many tokens."""
    return ITEMS_START + (num_tokens + MAX_PARTIALS) * _ITEM_FIELDS


def work_list(batch: PackedBatch, table_rows: list[int], tokens_per_item: int) -> NDArray[np.int32]:
    """Returns the number of items, the number of merges, the merges, and then the items."""
    span, number = spread(-(-batch.lengths // tokens_per_item))
    offset = number * tokens_per_item
    items = np.zeros((len(span), _ITEM_FIELDS), np.int64)
    items[:, 0], items[:, 2] = batch.offsets[span] + offset, batch.starts[span] + offset
    items[:, 1] = np.minimum(batch.lengths[span] - offset, tokens_per_item)
    items[:, 3], items[:, 6] = np.array(table_rows)[span], -1
    items[:, 5] = -(-(items[:, 2] + items[:, 1]) // SPLIT)
    # The longest go first, which evens out the programs' shares.
    items, merges = _split_longest(items[np.argsort(-items[:, 5], kind="stable")])
    items = np.concatenate([items, _fillers(batch, tokens_per_item)])

    header = np.zeros(ITEMS_START, np.int64)
    header[:MERGES_START] = len(items), len(merges)
    header[MERGES_START:][: merges.size] = merges.ravel()
    return np.concatenate([header, items.ravel()], dtype=np.int32)


def _split_longest(items: Integers) -> tuple[Integers, Integers]:
    chosen = np.flatnonzero((items[:, 1] == 1) & (items[:, 5] > 1))[:MAX_MERGES]
    chosen = chosen[items[chosen, 5].cumsum() <= MAX_PARTIALS]
    num_splits = items[chosen, 5]
    owner, split = spread(num_splits)
    parts = items[chosen[owner]]
    parts[:, 4], parts[:, 5], parts[:, 6] = split, split + 1, np.arange(len(parts))
    ends = num_splits.cumsum()
    merges = np.stack([items[chosen, 0], ends - num_splits, ends], axis=1)
    return np.concatenate([np.delete(items, chosen, axis=0), parts]), merges


def _fillers(batch: PackedBatch, tokens_per_item: int) -> Integers:
    """A graph's filler tokens attend to nothing, so their output is zero and not stale memory."""
    firsts = np.arange(batch.num_tokens, len(batch.ids), tokens_per_item)
    items = np.zeros((len(firsts), _ITEM_FIELDS), np.int64)
    items[:, 0], items[:, 1] = firsts, np.minimum(len(batch.ids) - firsts, tokens_per_item)
    items[:, 6] = -1
    return items
