"""`make host-check`: whether the host keeps a device busy, through DJL and `handle()`."""

import json
import operator
import os
import random
import selectors
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from gpu import stand_in
from support.in_process import ask, finish, load_service, submit
from support.names import ROOT, SMOL
from support.servers import djl_serving
from support.tiny_models import VOCAB, save

PROMPT_TOKENS = 1024
LEAST_BUSY = 0.9
MOST_PENALTY_COST = 1.3
_SECONDS = 120


def through_djl(rows, pass_ms):
    with tempfile.TemporaryDirectory() as name:
        folder, report = Path(name), Path(name, "report.json")
        shutil.copytree(ROOT / "model", folder / "bundle/model")
        shutil.copy(ROOT / "serving.properties", folder / "bundle")
        with (folder / "bundle/model/model.py").open("a") as entry_point:
            entry_point.write(f"sys.path.append({str(ROOT / 'tests')!r})\n")
            entry_point.write("__import__('gpu.stand_in').stand_in.install()\n")
        variables = {"STAND_IN": json.dumps([rows, pass_ms / 1000, str(report)])}
        variables |= {"OPTION_MODEL_ID": SMOL, "OPTION_THREADS": "1"}
        with djl_serving(folder / "bundle", folder / "home", **variables) as server:
            _stream_until(report, server, rows)
        return json.loads(report.read_text())


def _stream_until(report, server, rows):
    new_tokens = 2 * (stand_in.WARM_UP_PASSES + stand_in.TIMED_PASSES)
    choose, deadline = random.Random(0).choices, time.monotonic() + _SECONDS
    with ExitStack() as stack, selectors.DefaultSelector() as streams:
        for _ in range(rows):
            prompt = choose(range(100, 40_000), k=PROMPT_TOKENS)
            body = ask([prompt], stream=True, max_new_tokens=new_tokens, ignore_eos=True)
            connection = stack.enter_context(server.connect_and_send(body))
            streams.register(connection.sock, selectors.EVENT_READ)
        while not report.exists():
            assert time.monotonic() < deadline and "Traceback" not in server.log, server.log[-9999:]
            time.sleep(0.25)  # The callers share the cores, so they read in few, large pieces.
            for stream, _ in streams.select(0):
                stream.fileobj.recv(2**20)


def penalty_cost(rows=32, context=3000, turns=25, steps=20):
    """A tiny model's step with `repetition_penalty`, over one without: the turns' median."""
    with tempfile.TemporaryDirectory() as folder:
        save("llama", folder, max_position_embeddings=4096, vocab_size=32_000)
        service = load_service(folder, speculation=False, dtype="float32")
    prompt = random.Random(0).choices(range(VOCAB, 32_000), k=context)
    prompts = [[*prompt, row] for row in range(rows)]
    seconds = {1.0: [], 1.3: []}
    for penalty in [*seconds] * turns:
        parameters = {"max_new_tokens": steps + 9, "ignore_eos": True}
        jobs = submit(service, ask(prompts, repetition_penalty=penalty, **parameters)).jobs
        while not all(job.answers[0].tokens for job in jobs):
            service.step()
        started = time.perf_counter()
        for _ in range(steps):
            service.step()
        seconds[penalty].append(time.perf_counter() - started)
        finish(service)
    return statistics.median(map(operator.truediv, seconds[1.3], seconds[1.0]))


def main():
    os.environ |= {
        "OPT_OUT_TRACKING": "true",
        "DJL_OFFLINE": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    os.environ |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    missed = False
    for rows, pass_ms in ((256, 20), (32, 7)):
        figures = through_djl(rows, pass_ms)
        print(
            f"{rows} streams, {pass_ms} ms a pass: {figures['busy']:.0%} busy (at least "
            f"{LEAST_BUSY:.0%}); a step takes the host {figures['host_ms']:.1f} ms and "
            f"{figures['calls']} calls"
        )
        if "--calls" in sys.argv:
            print(json.dumps(figures["most_called"]))
        missed |= figures["busy"] < LEAST_BUSY
    cost = penalty_cost()
    print(f"A step with repetition_penalty takes {cost:.2f}x (at most {MOST_PENALTY_COST}x)")
    return missed or cost > MOST_PENALTY_COST


if __name__ == "__main__":
    sys.exit(main())
