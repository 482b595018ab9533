"""Carpool's scheduler and runner on a random model of Llama-2-7B's shape, beside its peers."""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

import torch
from transformers import AutoConfig

from carpool.platform.devices import choose_dtype
from carpool.settings import Settings
from carpool_deploy.bench.baselines import padded_call
from carpool_deploy.bench.workloads import WARM_UP, WORKLOADS, Workload
from gpu.driving import DEVICE, build_runner, generate, random_model

LLAMA_2_7B = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
LLAMA_2_7B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096}
EIGHT = Workload("eight", WORKLOADS["single"].shapes * 8)
VLLM_SECONDS = 200


def rates(contender, workloads, vocabulary, runs=3):
    """Median output tokens per second."""
    contender(WARM_UP.items(vocabulary))
    result = {}
    for workload in workloads:
        seconds = []
        for _ in range(runs):
            items, started = workload.items(vocabulary), time.perf_counter()
            assert contender(items) == workload.output_tokens
            seconds.append(time.perf_counter() - started)
        result[workload.name] = workload.output_tokens / statistics.median(seconds)
    return result


def memory_bandwidth():
    """Bytes read and written per second by a large copy."""
    source = torch.zeros(2**28, dtype=torch.uint8, device=DEVICE)
    target = source.clone()
    target[0].item()
    started = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    target[0].item()  # Waits for the device.
    return 2 * 20 * source.nbytes / (time.perf_counter() - started)


def measure(shape, workloads, **settings):
    workloads = [*workloads, EIGHT]
    config, bandwidth = AutoConfig.for_model("llama", **shape), memory_bandwidth()
    dtype = choose_dtype(Settings(), DEVICE, config)
    model = random_model("llama", dtype, **shape)
    read_per_token = sum(p.nbytes for p in model.parameters()) - model.lm_head.weight.nbytes
    padded = rates(padded_call(model), workloads, config.vocab_size, runs=1)
    runner = build_runner(model, **settings)
    ours = rates(lambda items: sum(map(len, generate(runner, items))), workloads, config.vocab_size)
    return {
        "path": runner.info.summary,
        "carpool": ours,
        "padded": padded,
        "vs_padded": {name: ours[name] / padded[name] for name in ours},
        "share_of_bandwidth": ours["single"] * read_per_token / bandwidth,
        "eight_prompts_vs_one": 8 * ours["single"] / ours["eight"],
    }


def vllm_rates():
    """In a process of its own, because it takes the whole GPU."""
    if not find_spec("vllm"):
        return "not installed"
    gc.collect()
    torch.cuda.empty_cache()
    try:
        command = [sys.executable, "-m", __spec__.name]
        output = subprocess.check_output(command, timeout=VLLM_SECONDS, text=True)
    except subprocess.SubprocessError as error:
        return f"failed: {error}"
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"single"')))


def _run_vllm():
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **LLAMA_2_7B)
        config.save_pretrained(folder)
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, gpu_memory_utilization=0.8)

        def run(items):
            results = llm.generate(
                [{"prompt_token_ids": prompt} for prompt, _ in items],
                [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in items],
                use_tqdm=False,
            )
            return sum(len(result.outputs[0].token_ids) for result in results)

        print(json.dumps(rates(run, [*WORKLOADS.values(), EIGHT], config.vocab_size)), flush=True)


if __name__ == "__main__":
    _run_vllm()
