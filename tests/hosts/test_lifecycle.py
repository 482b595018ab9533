import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from support.in_process import ask
from support.names import GPT2, S
from support.servers import free_port, is_gone, serving, start, wait_until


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


def test_sigterm_lets_work_in_flight_finish():
    with serving("embedded", GPT2) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, ask(S, max_new_tokens=150, ignore_eos=True, details=True))
        wait_until(server.last_step)
        assert server.stop(signal.SIGTERM) == 0
        assert reply.result().json()["details"]["generated_tokens"] == 150


def test_djl_does_not_outlive_a_killed_gateway(tiny):
    with serving("djl-rolling", tiny()) as server:
        children = server.descendants()
        server.stop(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, children)), seconds=30)
    assert len(children) > 1
