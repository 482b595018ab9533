"""256 rows on Carpool's engine, on transformers' continuous batching and on vLLM."""

import gc
import os
import time

import torch
from transformers import AutoModelForCausalLM

from carpool_deploy.bench.baselines import continuous_batching
from carpool_deploy.bench.workloads import Item
from gpu.driving import generate, the_device
from gpu.stages import need

ROWS = 256


def peers(trial):
    engine = trial.engine()
    ours = _rate(trial, lambda items: sum(map(len, generate(engine, items))))
    engine = None
    gc.collect()
    torch.cuda.empty_cache()
    model = AutoModelForCausalLM.from_pretrained(trial.checkpoint()).to(the_device())
    with continuous_batching(model, kv_tokens=ROWS * 512) as run:
        theirs = _rate(trial, run)
    return {"carpool": ours, "transformers": theirs, "against_transformers": ours / theirs}


def vllm(trial):
    need("vllm")
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that it ends with this process
    from vllm import LLM, SamplingParams

    on_loopback = "carpool.backends.vllm.rendezvous.WorkerExtension"
    llm = LLM(trial.checkpoint(), max_model_len=512, worker_extension_cls=on_loopback)

    def run(items):
        results = llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in items],
            [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in items],
            use_tqdm=False,
        )
        return sum(len(result.outputs[0].token_ids) for result in results)

    return {"vllm": _rate(trial, run)}


def _rate(trial, contender):
    """Output tokens per second: the better of two runs on fresh prompts, after a warm-up."""
    length, rates = 6 * trial.repeats, []
    for seed in range(3):
        items = [Item(prompt, length) for prompt in trial.prompts(ROWS, length, seed)]
        started = time.perf_counter()
        assert contender(items) == ROWS * length
        rates.append(ROWS * length / (time.perf_counter() - started))
    return max(rates[1:])
