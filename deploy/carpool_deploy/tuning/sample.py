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
    """The sample is shuffled, since a file is often sorted and a trial may read only its start."""
    usable = islice((row for row in dataset.rows() if not row.error), _MOST_ROWS)
    rows = next(chunks(usable, _MOST_ROWS, _MOST_BYTES), [])
    sample = [(row.input, row.parameters or {}) for row in rows]
    if not sample:
        raise SetupError(f"no row of {dataset.location} can be used: {next(dataset.rows()).error}")
    random.Random(0).shuffle(sample)
    return sample
