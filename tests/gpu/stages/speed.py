"""Memory, speed and invariance of the whole engine, loaded as a server would load it."""

import random
import time
from itertools import product

import torch

from carpool.plans.blocks import blocks_for
from carpool.plans.forward import Span
from gpu.driving import add, finish, generate, logits, the_device

GIB = 2**30
SAMPLERS = {
    "greedy": {},
    "top_k": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top_p": {"temperature": 0.7, "top_k": 0, "top_p": 0.9},
}
_SMALL_GPU_BYTES = 22 * GIB
_MORE_THAN_ENOUGH_TOKENS = 500


def memory(trial):
    trial.checkpoint()
    torch.cuda.empty_cache()
    spare = max(0, torch.cuda.mem_get_info()[0] - _SMALL_GPU_BYTES)
    figures = {"whole": _memory_of(trial)}
    ballast = torch.empty(spare, dtype=torch.uint8, device=the_device())
    figures |= {"22 GiB": _memory_of(trial), "22 GiB, int8": _memory_of(trial, quantize="int8")}
    del ballast
    return figures | {"most_stranded_mib": max(each["stranded_mib"] for each in figures.values())}


def _memory_of(trial, **settings):
    started = time.perf_counter()
    engine = trial.engine(**settings)
    seconds = time.perf_counter() - started
    generate(engine, [(prompt, 2) for prompt in trial.prompts(256, 32)], **SAMPLERS["top_p"])
    torch.cuda.empty_cache()
    return {
        "load_seconds": seconds,
        "kv_tokens": engine.runner.info.kv_tokens,
        "tokens_in_a_pass": engine.max_tokens,
        "stranded_mib": (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) / 2**20,
    }


def speed(trial):
    bandwidth = _memory_bandwidth(trial)
    engine = trial.engine()
    info, steps = engine.runner.info, {}
    for rows, context, sampler in product((1, 32, 256), (128, 1024, 8192), SAMPLERS):
        if rows * (context + _MORE_THAN_ENOUGH_TOKENS) <= info.kv_tokens:
            name = f"{rows} x {context}, {sampler}"
            steps[name] = step_ms(trial, engine, rows, context, **SAMPLERS[sampler])

    def share_of_bandwidth(context):
        # A token reads one row of the input embedding, and all of every other weight.
        embedding = engine.runner.model.forward.decoder.embed.weight.nbytes
        read = info.weight_bytes[0] - embedding + context * info.kv_bytes_per_token
        return read / (step_ms(trial, engine, 1, context) / 1000) / bandwidth

    def eight_or_one(count):
        seeds = iter(range(10**6))
        return trial.milliseconds(
            lambda: generate(
                engine, [(p, trial.repeats) for p in trial.prompts(count, 32, next(seeds))]
            )
        )

    rows = min(256, info.kv_tokens // (1024 + _MORE_THAN_ENOUGH_TOKENS))
    figures = {
        "path": info.summary,
        "bandwidth_gb_s": bandwidth / 1e9,
        "step_ms": steps,
        "share_of_bandwidth_at_1k": share_of_bandwidth(1024),
        "share_of_bandwidth_at_32k": share_of_bandwidth(min(32768, info.kv_tokens - 1024)),
        "eight_prompts_against_one": eight_or_one(8) / eight_or_one(1),
    }
    wall_ms = step_ms(trial, engine, rows, 1024)
    with torch.profiler.profile() as profile:
        generate(engine, [(prompt, 4) for prompt in trial.prompts(32, 128)])
    profile.export_chrome_trace(str(trial.results / "profile.json.gz"))
    # These passes write over the prefix cache, so they come last. Sampling counts as idle.
    tables = [list(range(row * 65, row * 65 + 65)) for row in range(rows)]
    decode = [Span([1], 1024, blocks, True) for blocks in tables]
    figures["busy_share"] = trial.milliseconds(lambda: logits(engine, decode)) / wall_ms
    figures["prefill_ms"] = {n: _prefill_ms(trial, engine, n) for n in (32, 512, 2048, 8192)}
    return figures


def invariance(trial):
    figures, times = {}, {}
    for is_on in (True, False):
        engine = trial.engine(batch_invariant=is_on)
        figures[f"answers_with_it_{'on' if is_on else 'off'}"] = _distinct_answers(trial, engine)
        times[is_on] = {f"{rows} rows": step_ms(trial, engine, rows, 128) for rows in (1, 32, 256)}
        times[is_on]["prefill"] = _prefill_ms(trial, engine, 2048)
        del engine
    costs = {name: times[True][name] / times[False][name] for name in times[True]}
    return figures | {"costs": costs, "highest_cost": max(costs.values())}


def step_ms(trial, engine, rows, context, **parameters):
    """The wall time of a step in which every row decodes, with its text."""
    prompts = trial.prompts(rows, context)
    jobs = [add(engine, prompt, _MORE_THAN_ENOUGH_TOKENS, **parameters) for prompt in prompts]
    while not all(job.answers[0].tokens or job.error for job in jobs):
        engine.step()
    milliseconds = trial.milliseconds(engine.step)
    assert not any(job.done for job in jobs), "a row ended while it was being timed"
    for job in jobs:
        engine.cancel(job)
    return milliseconds


def _prefill_ms(trial, engine, length):
    spans = [Span([1] * length, 0, list(range(blocks_for(length))), True)]
    return trial.milliseconds(lambda: logits(engine, spans))


def _distinct_answers(trial, engine):
    """Copies of one prompt arrive amid others, some with a cached prefix and some without."""
    chance, (prompt,), copies, others = random.Random(0), trial.prompts(1, 600), [], []
    for number in range(trial.copies):
        salt = chance.choice(["", str(number)])
        copies.append(add(engine, prompt, 3 * trial.repeats, cache_salt=salt, details=True))
        (other,) = trial.prompts(1, chance.randint(1, 700), number)
        others.append(add(engine, other, chance.randint(1, 3 * trial.repeats), **SAMPLERS["top_p"]))
        for _ in range(chance.choice([0, 0, 1, 3])):
            engine.step()
    finish(engine, copies + others)
    return len({repr(job.answers[0].tokens) for job in copies})


def _memory_bandwidth(trial):
    """Bytes read and written per second by a large copy."""
    source = torch.zeros(GIB, dtype=torch.uint8, device=the_device())
    target = source.clone()
    return 2 * source.nbytes / (trial.milliseconds(lambda: target.copy_(source)) / 1000)
