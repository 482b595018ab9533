"""Collectives inside a graph, and `handle()` on two GPUs."""

import json
import os
import tempfile

import torch
import torch.distributed as dist

from carpool.distributed import collectives
from carpool.platform.child_processes import LOOPBACK_INTERFACES
from carpool.runner.cuda_graphs import capturer
from gpu.checkpoints import TINY
from gpu.driving import generate, load_engine, the_device
from gpu.stages import NotRun, need
from support.names import ROOT


def captured_collectives(trial):
    """A world of one rank needs only one GPU."""
    device = the_device()
    os.environ |= LOOPBACK_INTERFACES
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        given, result = torch.ones(8, device=device), torch.zeros(1, 8, device=device)

        def run():
            result.copy_(collectives.gather(collectives.add_up(given * 2, in_rank_order=True)))

        run()
        figures = {"counted": collectives.count()}
        replay = capturer(device)(run)
        given.fill_(3)
        replay()
        figures["is_right"] = result.tolist() == [[6] * 8]
        del replay
        dist.destroy_process_group()
    return figures


def two_gpus(trial):
    if torch.cuda.device_count() < 2:
        raise NotRun("it needs two GPUs")
    need("deepspeed", "djl_python", "prometheus_client", "psutil", "pydantic")
    return through_handle(trial)


def through_handle(trial):
    """Three callers in one dynamic batch at degree 2, against degree 1 in float32."""
    from djl_python import Input

    from model import model

    folder = trial.checkpoint("tiny", **TINY)
    prompts = [list(range(1, length)) for length in (2, 9, 40)]
    expected = generate(
        load_engine(folder, dtype="float32", kv_cache_mb=8), [(p, 12) for p in prompts]
    )
    start, batch = Input(), Input()
    start.properties |= {"model_dir": str(ROOT), "model_id": folder, "tensor_parallel_degree": "2"}
    start.properties |= {"task": "text-generation", "dtype": "float32", "kv_cache_mb": "8"}
    model.handle(start)
    batch.properties["batch_size"] = str(len(prompts))
    for number, prompt in enumerate(prompts):
        body = {"inputs": [prompt], "parameters": {"max_new_tokens": 12, "details": True}}
        batch.content.add(f"batch_{number:03}.data", json.dumps(body).encode())
    replies = [json.loads(body)[0] for body in model.handle(batch).content.get_values()]
    tokens = [[token["id"] for token in reply["details"]["tokens"]] for reply in replies]
    return {"same_tokens": tokens == expected}
