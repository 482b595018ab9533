"""The inputs that every trial runs on."""

import random
from itertools import islice

from carpool.errors import SetupError
from carpool.platform.units import MIB
from carpool_deploy.bulk.dataset import Dataset
from carpool_deploy.bulk.runners import chunks
from carpool_deploy.tuning.trial import Sample

_MOST_ROWS, _MOST_BYTES = 2000, 256 * MIB


def take_sample(dataset: Dataset) -> Sample:
    """Shuffled, because a file is often sorted and a short trial reads only the start."""
    asks = islice((ask for ask in dataset.asks() if not ask.error), _MOST_ROWS)
    sample = [
        (ask.input, ask.parameters or {}) for ask in next(chunks(asks, _MOST_ROWS, _MOST_BYTES), [])
    ]
    if not sample:
        raise SetupError(f"no row of {dataset.place} can be used: {next(dataset.asks()).error}")
    random.Random(0).shuffle(sample)
    return sample
