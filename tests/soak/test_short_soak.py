from functools import cache

import pytest

from soak.mixed import ROUND, soak
from soak.traffic import calls
from support.servers import HOSTS

traffic = cache(calls)


@pytest.mark.parametrize("host", HOSTS)
def test_every_answer_is_the_solo_answer(tiny, host):
    outcome = soak(host, tiny(), traffic(tiny(), ROUND))
    assert outcome.faults == []
    assert outcome.counts["checked"] + outcome.counts["left"] == ROUND
    assert outcome.counts["refused"] and outcome.counts["left"]
