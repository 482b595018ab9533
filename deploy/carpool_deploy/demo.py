"""`make demo`: three clients send three prompts each through boto3, together and one by one."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

import boto3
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


def main() -> None:
    """Arguments are passed on to `carpool serve`."""
    print("Starting the server. The first run downloads the model.", flush=True)
    try:
        server = LocalServer(*sys.argv[1:])
    except SetupError:
        sys.exit(1)  # The server has said why.
    with server:
        runtime = boto3.client(
            "sagemaker-runtime",
            endpoint_url=server.url,
            region_name="us-east-1",
            aws_access_key_id=api_key() or "local",
            aws_secret_access_key="local",
            config=Config(read_timeout=600, retries={"total_max_attempts": 1}, proxies={}),
        )

        def invoke(prompts: list[str], parameters: dict[str, object]) -> list[str]:
            reply = runtime.invoke_endpoint(
                EndpointName="carpool",
                ContentType="application/json",
                Body=json.dumps({"inputs": prompts, "parameters": parameters}),
            )
            return [result["generated_text"] for result in json.load(reply["Body"])]

        invoke(["Hello"], {"max_new_tokens": 2})
        warm_up_steps = len(server.get("/timeline"))
        started = time.perf_counter()
        with ThreadPoolExecutor(len(CLIENTS)) as pool:
            together = list(pool.map(lambda client: invoke(*client), CLIENTS))
        together_seconds = time.perf_counter() - started
        steps = server.get(f"/timeline?after={warm_up_steps}")

        started = time.perf_counter()
        alone = [[invoke([p], parameters)[0] for p in prompts] for prompts, parameters in CLIENTS]
        alone_seconds = time.perf_counter() - started

    _print_answers(together)
    _print_grouping(steps)
    print(f"\nTogether: {together_seconds:.1f} s. One by one: {alone_seconds:.1f} s.")
    verdict = "the same answers" if together == alone else "some answers differ"
    print(f"That is {alone_seconds / together_seconds:.1f}x as fast, and {verdict}.")


def _print_answers(answers: list[list[str]]) -> None:
    for number, ((prompts, parameters), texts) in enumerate(zip(CLIENTS, answers, strict=True), 1):
        print(f"\nClient {number} asked with {json.dumps(parameters)}")
        for prompt, text in zip(prompts, texts, strict=True):
            print(f"  {prompt} -> {escape_control_chars(' '.join(text.split()))}")


def _print_grouping(steps: list[dict[str, Any]]) -> None:
    print("\nHow they were grouped")
    for inputs, run in groupby(steps, key=lambda step: len(step["inputs"])):
        print(f"  {len(list(run)):3} passes of {inputs} {'#' * inputs}")


if __name__ == "__main__":
    main()
