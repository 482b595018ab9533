"""A little of each part of `make soak`, and proof that its checks can fail."""

import json
import time
from contextlib import closing
from functools import cache

import psutil
import pytest

from soak import limit_cases, limits, overload
from soak.mixed import soak
from soak.traffic import make_calls
from support.in_process import ask
from support.servers import HOSTS, serving

NUM_CALLS = 300
calls_for = cache(make_calls)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow("djl-dynamic")
def test_every_answer_is_the_one_that_transformers_gives_alone(tiny, host):
    outcome = soak(host, tiny(), calls_for(tiny(), NUM_CALLS), NUM_CALLS)
    assert outcome.faults == []
    assert outcome.counts["checked"] + outcome.counts["left"] == NUM_CALLS
    assert outcome.counts["refused"] and outcome.counts["left"]


def test_no_answer_would_pass_for_another_callers(tiny):
    answered = [call for call in calls_for(tiny(), NUM_CALLS) if call.status == 200]
    for call in answered:
        assert [other for other in answered if other.is_answered_by(call.expected)] == [call]


def test_a_pair_of_parameters_has_both_at_their_limits():
    cases = limit_cases.suites(seed=0)[-1].cases
    body = json.loads(cases["long_list+beams"]().body)
    assert (len(body["inputs"]), body["parameters"]["num_beams"]) == (31, 128)
    assert "beams+choices" not in cases


@pytest.mark.slow
def test_the_search_sees_a_server_that_stands_still(tiny):
    stream = ask("Hi", stream=True, max_new_tokens=200, ignore_eos=True)
    with closing(limits.Trial("embedded", tiny(), stream)) as trial:
        process = psutil.Process(trial.server.process.pid)
        trial.bystander.reset()
        process.suspend()
        time.sleep(1)
        process.resume()
        assert trial.bystander.longest_wait > limits.MAX_WAIT_SECONDS
        report = trial.measure("empty", limit_cases.Case(b""))
        assert any("the body is empty" in miss for miss in report.misses)
        assert trial.terminate_during(limit_cases.Case(b'["a"]')) < limits.MAX_EXIT_SECONDS
        assert trial.server.process.returncode == 0


@pytest.mark.slow
def test_the_overload_is_refused_and_answered(tiny):
    with serving("embedded", tiny(), max_requests=overload.MAX_REQUESTS) as server:
        outcome = overload.measure(server, turns=1, seconds=3, settling_seconds=0)
        assert server.metric("carpool_turned_away_total") > outcome.peak_rate
    assert outcome.overload_rate > 0
