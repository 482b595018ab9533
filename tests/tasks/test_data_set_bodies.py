import json
import math

import pytest

from carpool.errors import Unavailable
from carpool.protocol.wire import RawRequest
from support.in_process import events, finish, load_service, shared_model, shared_service
from support.names import SST2
from support.samples import close_to


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ('"fine, thanks"', ["fine, thanks"]),
        ("id,Inputs\n1,good\n\n2,bad\n", ["good", "bad"]),
        ("inputs,Inputs\ngood,bad\n", ["good"]),
        ('id, inputs\n1, "Awful, broke"', ["Awful, broke"]),
        pytest.param("good" + "\n" * 25_000 + "bad", ["good", "bad"], id="many blank lines"),
        ("good,bad", [["good", "bad"]]),
    ],
)
def test_csv_with_and_without_a_header(body, inputs):
    service = shared_service(SST2)
    request = service.parse(RawRequest(body.encode(), "text/csv"))
    finish(service)
    assert events(request.reply([]).body) == close_to(shared_model(SST2).predict(inputs))


def test_a_body_beyond_the_queue_is_paced_and_out_of_time_keeps_its_lines_in_step(tiny):
    service = load_service(tiny(), task="embedding", max_batch_inputs=4, max_queued_inputs=16)
    raw = RawRequest(
        "\n".join(json.dumps(f"row {n}") for n in range(500)).encode(), "application/jsonl"
    )
    request = service.parse(raw)
    assert max(map(len, finish(service))) == 4
    whole = events(request.reply([]).body)
    assert whole[499] == close_to(shared_model(tiny(), task="embedding").predict("row 499"))

    late = service.parse(raw)
    others = [service.parse(raw) for _ in range(4)]
    assert others[-1].reply([]).status == 429
    answered = ""
    while not answered:
        service.step()
        answered = late.reply([]).body
    service.drop(late, Unavailable("too late"))
    service.reply_deadline = math.inf
    lines = events(answered + late.reply([]).body)
    assert (len(lines), lines[0], lines[-1]["line"]) == (500, close_to(whole[0]), 500)


def test_a_fault_in_reading_ends_only_that_data_set():
    def breaks():
        raise OSError("/private/path")

    service = shared_service(SST2)
    broken = service.parse(RawRequest(b'"good"\n', "application/jsonl", more=breaks))
    beside = service.parse(RawRequest(b'"good"\n', "application/jsonl"))
    finish(service)
    answer, error = events(broken.reply([]).body)
    assert events(beside.reply([]).body) == [close_to(answer)]
    assert (error["code"], error["line"], "private" in error["error"]) == (500, 2, False)
