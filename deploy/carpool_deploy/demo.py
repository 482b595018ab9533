"""`make demo`: three clients send three prompts each through boto3, together and one by one.

`make demo-djl` passes `--djl`, which puts DJL and `handle()` between the port and the model.
"""

import json
import os
import pty
import re
import sys
import termios
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import boto3
import psutil
from botocore.config import Config

from carpool.errors import SetupError
from carpool_deploy.api_key import api_key
from carpool_deploy.local_server import LocalServer
from carpool_deploy.terminal import escape_control_chars

CLIENTS: list[tuple[list[str], dict[str, object]]] = [
    (
        ["The capital of France is", "Water boils at", "The largest planet is"],
        {"max_new_tokens": 24},
    ),
    (
        ["Once upon a time,", "My favourite food is", "On Sunday morning we"],
        {"max_new_tokens": 32, "temperature": 0.7, "seed": 7},
    ),
    (
        ["Batching saves time because", "A good test is one that", "To make tea, first"],
        {"max_new_tokens": 28, "repetition_penalty": 1.2, "stop": ["\n"]},
    ),
]
ROUNDS = 2

# Without these, a prompt would be cheaper the second time, and a lone request in dynamic mode
# would wait for company. Either would make the comparison unfair.
_FAIR_SETTINGS = ("--set=prefix_caching=false", "--set=max_batch_delay=10")

Answers = list[list[str]]


class ServerLog:
    """The server's output, which is shown as it comes and kept for the summary."""

    def __init__(self) -> None:
        self._content = bytearray()
        if sys.stderr.isatty():  # A download shows its progress only on a terminal.
            self._reader, self.writer = pty.openpty()
            termios.tcsetwinsize(self.writer, termios.tcgetwinsize(sys.stderr))
        else:
            self._reader, self.writer = os.pipe()
        self._copier = threading.Thread(target=self._copy, daemon=True)
        self._copier.start()

    def find(self, pattern: str) -> list[str]:
        return re.findall(pattern, self._content.decode(errors="replace"))

    def close(self) -> None:
        os.close(self.writer)
        self._copier.join(timeout=5)

    def _copy(self) -> None:
        with suppress(OSError):  # A terminal ends with an error, where a pipe ends empty.
            while data := os.read(self._reader, 4096):
                self._content += data
                sys.stderr.buffer.write(data)
                sys.stderr.flush()


@dataclass(frozen=True)
class Leg:
    """One timed way of sending all the prompts."""

    seconds: float
    answers: Answers
    passes: list[dict[str, Any]]


class Clients:
    """The callers, who use an unmodified boto3."""

    def __init__(self, server: LocalServer) -> None:
        self._server = server
        self._runtime = boto3.client(
            "sagemaker-runtime",
            endpoint_url=server.url,
            region_name="us-east-1",
            aws_access_key_id=api_key() or "local",
            aws_secret_access_key="local",
            config=Config(read_timeout=600, retries={"total_max_attempts": 1}, proxies={}),
        )

    def together(self) -> Answers:
        with ThreadPoolExecutor(len(CLIENTS)) as pool:
            return list(pool.map(lambda client: self._invoke(*client), CLIENTS))

    def one_by_one(self) -> Answers:
        return [
            [self._invoke([prompt], parameters)[0] for prompt in prompts]
            for prompts, parameters in CLIENTS
        ]

    def timed(self, send: Callable[[], Answers]) -> Leg:
        last_step = max((step["step"] for step in self._server.get("/timeline")), default=0)
        started = time.perf_counter()
        answers = send()
        seconds = time.perf_counter() - started
        return Leg(seconds, answers, self._server.get(f"/timeline?after={last_step}"))

    def _invoke(self, prompts: list[str], parameters: dict[str, object]) -> list[str]:
        reply = self._runtime.invoke_endpoint(
            EndpointName="carpool",
            ContentType="application/json",
            Body=json.dumps({"inputs": prompts, "parameters": parameters}),
        )
        return [result["generated_text"] for result in json.load(reply["Body"])]


def main() -> None:
    """Arguments are passed on to `carpool serve`."""
    print("Starting the server. The first run downloads the model.", flush=True)
    log = ServerLog()
    try:
        with LocalServer(*_FAIR_SETTINGS, *sys.argv[1:], output=log.writer) as server:
            route = _route()
            clients = Clients(server)
            together, alone = [], []
            # The two take turns, so that neither pays alone for a cold start or a busy moment.
            for _ in range(ROUNDS):
                together.append(clients.timed(clients.together))
                alone.append(clients.timed(clients.one_by_one))
    except SetupError:
        sys.exit(1)  # The server has said why.
    finally:
        log.close()

    best_together = min(together, key=lambda leg: leg.seconds)
    _print_answers(best_together.answers)
    print("\nThe way of each request")
    print("  " + "\n  -> ".join(route))
    _print_speed_ups(log)
    _print_grouping(best_together.passes)
    _print_comparison(together, alone)


def _route() -> list[str]:
    """The route is read from the running processes, so it cannot claim a DJL that is not there."""
    route = ["boto3", "Carpool's local port"]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_worker = any(word.endswith("djl_python_engine.py") for word in process.cmdline())
            if is_worker:
                return [
                    *route,
                    f"DJL, in Java (process {process.ppid()})",
                    f"handle() of model/model.py, in DJL's Python worker (process {process.pid})",
                    "the model",
                ]
    return [*route, "the model, in the same process (make demo-djl goes through DJL)"]


def _print_answers(answers: Answers) -> None:
    for number, ((prompts, parameters), texts) in enumerate(zip(CLIENTS, answers, strict=True), 1):
        print(f"\nClient {number} asked with {json.dumps(parameters)}")
        for prompt, text in zip(prompts, texts, strict=True):
            print(f"  {prompt} -> {escape_control_chars(' '.join(text.split()))}")


def _print_speed_ups(log: ServerLog) -> None:
    print("\nKernels and speed-ups")
    for line in dict.fromkeys(log.find(r"(?:[\w./-]+ runs [^;\r\n]+|Running without [^\r\n]+)")):
        print(f"  {line}")


def _print_grouping(passes: list[dict[str, Any]]) -> None:
    print("\nHow they were grouped")
    for inputs, run in groupby(passes, key=lambda step: len(step["inputs"])):
        print(f"  {len(list(run)):3} passes of {inputs} {'#' * inputs}")


def _print_comparison(together: list[Leg], alone: list[Leg]) -> None:
    fast = min(leg.seconds for leg in together)
    slow = min(leg.seconds for leg in alone)
    print(f"\nTogether: {fast:.1f} s. One by one: {slow:.1f} s. Each is the best of {ROUNDS}.")
    is_same = all(leg.answers == alone[0].answers for leg in together + alone)
    verdict = "the same answers" if is_same else "some answers differ"
    print(f"That is {slow / fast:.1f}x as fast, and {verdict}.")


if __name__ == "__main__":
    main()
