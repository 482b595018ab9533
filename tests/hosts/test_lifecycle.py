import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from support.in_process import ask, events
from support.names import GPT2, S
from support.servers import HOSTS, free_port, is_gone, serving, start, wait_until


@pytest.mark.parametrize("host", ["embedded", "djl-rolling"])
def test_ping_is_never_200_if_the_model_does_not_load(tiny, tmp_path, host):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-99])
    port = free_port()
    server, statuses = start(host, str(folder), port=port), set()

    def has_exited():
        with suppress(requests.ConnectionError):
            statuses.add(requests.get(f"http://127.0.0.1:{port}/ping", timeout=30).status_code)
        return server.process.poll() is not None

    wait_until(has_exited)
    assert (statuses, server.process.returncode) == ({503}, 1)
    assert "damaged or cut short" in server.log


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow("embedded", "djl-dynamic")
def test_sigterm_lets_work_in_flight_finish(host):
    with serving(host, GPT2) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, ask(S, max_new_tokens=150, ignore_eos=True, details=True))
        wait_until(server.last_step)
        assert server.stop(signal.SIGTERM) == 0
        assert reply.result().json()["details"]["generated_tokens"] == 150


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow("djl-dynamic")
def test_work_that_cannot_finish_gets_an_error_and_the_server_exits(host):
    """Out of time after Ctrl-C on the embedded host, and with a killed worker under DJL."""
    endless = {"max_new_tokens": 1000, "ignore_eos": True, "do_sample": True, "n": 16}
    with serving(host, GPT2) as server, ThreadPoolExecutor(1) as pool:
        children = server.descendants()
        replies = pool.submit(server.together, ask(S, **endless), ask(S, True, **endless))
        wait_until(lambda: server.metric("carpool_batch_inputs_sum") > server.last_step() + 4)
        if host == "embedded":
            server.process.send_signal(signal.SIGINT)
        for child in children:
            if "djl_python_engine.py" in " ".join(child.cmdline()):
                child.kill()
        whole, streamed = replies.result(timeout=30)
        assert server.process.wait(30) == (host != "embedded")
    assert whole.status_code == 503
    assert 503 in (streamed.status_code, events(streamed.text)[-1]["code"])
    assert all(map(is_gone, children))


def test_ping_tells_of_a_frozen_jvm_and_djl_does_not_outlive_a_killed_gateway(tiny):
    with serving("djl-rolling", tiny()) as server:
        children = server.descendants()
        (jvm,) = [child for child in children if child.name() == "java"]
        jvm.suspend()
        try:
            frozen = requests.get(f"{server.url}/ping", timeout=15)
            metrics = requests.get(f"{server.url}/metrics", timeout=15)
        finally:
            jvm.resume()
        assert (frozen.status_code, metrics.status_code) == (503, 200)
        assert "has not answered /ping" in frozen.json()["error"]
        wait_until(lambda: server.get("/ping").ok, seconds=30)

        server.stop(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, children)), seconds=30)
    assert len(children) > 1
