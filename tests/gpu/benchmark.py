"""Carpool on a random model of Llama-2-7B's shape, beside its peers."""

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
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, PreTrainedTokenizerFast

from carpool.platform.devices import choose_dtype
from carpool.settings import Settings
from carpool_deploy.bench.baselines import padded_call
from carpool_deploy.bench.workloads import WARM_UP, WORKLOADS, Workload
from gpu.driving import DEVICE, build_runner, generate, random_model

LLAMA_2_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
EIGHT = Workload("eight", WORKLOADS["single"].shapes * 8)
VLLM_SECONDS = 200

# A GPU machine may have only torch, transformers and Triton, and no network to install these.
WHOLE_ENGINE_NEEDS = ("accelerate", "llguidance", "prometheus_client", "psutil", "pydantic")
WHOLE_ENGINE = (
    "the whole of Model.generate: validation, scheduling, the model, greedy sampling, "
    "log-probabilities and detokenising"
)
RUNNER_ONLY = (
    "only scheduling, the model and greedy sampling, with no validation or detokenising, "
    "so these figures are not comparable with vLLM's"
)
WHOLE_VLLM = (
    "the whole of LLM.generate: validation, scheduling, the model, greedy sampling and "
    "detokenising, with no log-probabilities"
)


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


def save_tokenizer(folder, vocabulary):
    """One word for each id, so that both engines detokenise and nothing is downloaded."""
    words = WordLevel({f"w{token}": token for token in range(vocabulary)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


def free_gpu_memory():
    gc.collect()
    torch.cuda.empty_cache()


def whole_engine_rates(folder, workloads, vocabulary, settings):
    from carpool.api import Model
    from carpool.service.service import Service
    from carpool_deploy.bench.timing import bench_settings, carpool_contender

    service = Service.load(bench_settings({"model_id": folder, **settings}))
    with Model(service) as model:
        measured = rates(carpool_contender(model), workloads, vocabulary)
        return service.engine.runner.info.summary, measured


def runner_rates(model, workloads, vocabulary, settings):
    runner = build_runner(model, **settings)
    measured = rates(lambda items: sum(map(len, generate(runner, items))), workloads, vocabulary)
    return runner.info.summary, measured


def measure(shape, workloads, **settings):
    workloads = [*workloads, EIGHT]
    config, bandwidth = AutoConfig.for_model("llama", **shape), memory_bandwidth()
    dtype = choose_dtype(Settings(), DEVICE, config)
    model = random_model("llama", dtype, **shape)
    # A token reads one row of the input embedding, and all of every other weight.
    embedding = model.get_input_embeddings().weight.nbytes
    read_per_token = sum(parameter.nbytes for parameter in model.parameters()) - embedding
    padded = rates(padded_call(model), workloads, config.vocab_size, runs=1)
    if missing := [name for name in WHOLE_ENGINE_NEEDS if not find_spec(name)]:
        includes = f"{RUNNER_ONLY}; the whole engine needs {', '.join(missing)}"
        path, ours = runner_rates(model, workloads, config.vocab_size, settings)
    else:
        includes = WHOLE_ENGINE
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            save_tokenizer(folder, config.vocab_size)
            del model
            free_gpu_memory()
            path, ours = whole_engine_rates(folder, workloads, config.vocab_size, settings)
    return {
        "path": path,
        "includes": includes,
        "carpool": ours,
        "padded": padded,
        "vs_padded": {name: ours[name] / padded[name] for name in ours},
        "share_of_bandwidth": ours["single"] * read_per_token / bandwidth,
        "eight_prompts_vs_one": 8 * ours["single"] / ours["eight"],
    }


def vllm_rates():
    """vLLM runs in a process of its own, because it takes the whole GPU."""
    if not find_spec("vllm"):
        return "not installed"
    free_gpu_memory()
    try:
        command = [sys.executable, "-m", __spec__.name]
        output = subprocess.check_output(command, timeout=VLLM_SECONDS, text=True)
    except subprocess.SubprocessError as error:
        return f"failed: {error}"
    figures = next(line for line in output.splitlines() if line.startswith('{"single"'))
    return {"includes": WHOLE_VLLM, **json.loads(figures)}


def _run_vllm():
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **LLAMA_2_7B)
        config.save_pretrained(folder)
        save_tokenizer(folder, config.vocab_size)
        llm = LLM(folder, load_format="dummy", gpu_memory_utilization=0.8)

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
