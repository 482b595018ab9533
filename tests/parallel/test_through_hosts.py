"""A real model on two and three CPU ranks, behind each host."""

import ipaddress
import re
import signal

import psutil
import pytest

from support.in_process import ask, events, shared_model, shared_service
from support.names import SMOL, S, words
from support.oracle import oracle
from support.servers import is_gone, ranks_under, serving, wait_until

pytestmark = pytest.mark.slow(("embedded", 3))

SETUPS = [("embedded", 3), ("djl-rolling", 2)]
FEW = {"max_new_tokens": 6}


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def sharded(request):
    host, degree = request.param
    with serving(host, SMOL, tensor_parallel_degree=degree, max_batch_tokens=256) as server:
        server.degree = degree
        yield server


def test_tokens_equal_degree_1_streamed_or_not(sharded):
    prompts = ["Hi", S, words(200), "Hello", S, S]
    options = [FEW] * 4 + [FEW | {"temperature": 1.2, "seed": 3}, FEW | {"num_beams": 3}]
    body = {"inputs": prompts, "parameters": options}
    whole, streamed = sharded.together(body, body | {"stream": True})
    assert whole.json() == shared_model(SMOL).generate(prompts, options)
    assert whole.json()[2]["generated_text"] == oracle(SMOL).text(words(200), **FEW)
    joined = [""] * len(prompts)
    for line in events(streamed.content.decode()):
        joined[line["index"]] += line["token"]["text"]
    assert joined == [result["generated_text"] for result in whole.json()]


def test_all_ranks_go_on_from_one_unseeded_draw(sharded):
    result = sharded.post(ask(S, do_sample=True, details=True, **FEW)).json()
    again = shared_model(SMOL).generate(S, do_sample=True, seed=result["details"]["seed"], **FEW)
    assert result["generated_text"] == again["generated_text"]


def test_a_one_token_prompt_around_one_past_1024_tokens(sharded):
    for prompt in ("Hello", words(1200), "Hello"):
        result = sharded.post(ask(prompt, max_new_tokens=3)).json()
        assert result["generated_text"] == oracle(SMOL).text(prompt, max_new_tokens=3)


def test_the_layers_are_really_split(sharded):
    shares = re.search(r"The ranks hold (.*) MiB", sharded.log)[1].split(", ")
    (whole,) = shared_service(SMOL).engine.runner.info.weight_bytes
    embedding = oracle(SMOL).model.get_input_embeddings().weight.nbytes
    # Each rank has the whole embedding. The tied head becomes one more matrix, shared out.
    split = [int(share) * 2**20 - embedding for share in shares]
    assert len(split) == len(ranks_under(sharded.process.pid)) == sharded.degree
    assert sum(split) == pytest.approx(whole, rel=0.01)
    assert max(split) < 1.15 * whole / sharded.degree


def test_ranks_listen_only_on_loopback(sharded):
    sockets = [link for rank in ranks_under(sharded.process.pid) for link in rank.net_connections()]
    listening = [link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN]
    assert sockets
    assert all(ipaddress.ip_address(address).is_loopback for address in listening)


def test_no_rank_outlives_its_parent_even_if_stopped(sharded):
    """The last test of each setup, since it ends the server."""
    ranks = ranks_under(sharded.process.pid)
    ranks[0].suspend()
    ranks[0].parent().send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, ranks)), seconds=10)
    if sharded.host != "embedded":
        assert sharded.process.wait(30) == 1
