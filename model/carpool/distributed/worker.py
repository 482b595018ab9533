"""A rank's whole life: load a shard, then do as the serving process says until it is gone."""

import logging
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from carpool.distributed.messages import LoadShard, RunPlan
from carpool.distributed.sharding import load_shard
from carpool.errors import CarpoolError
from carpool.models.load_errors import as_load_error
from carpool.platform.devices import choose_device, is_out_of_memory
from carpool.runner.builder import RunnerBuilder
from carpool.runner.local import LocalRunner

log = logging.getLogger("carpool.rank")

# Loading may take this long. The parent times every later pass itself.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


def main() -> None:
    link = Connection(int(sys.argv[1]))
    load: LoadShard = link.recv()
    logging.basicConfig(format=f"rank {load.rank}: %(levelname)s %(message)s", stream=sys.stdout)
    logging.getLogger("carpool").setLevel(logging.WARNING if load.rank else logging.INFO)
    runner = _guarded(partial(_load, load))
    if not isinstance(runner, LocalRunner):
        link.send(runner)
        link.recv()  # Leaving now would hide this error behind the others' broken collectives.
        return
    link.send(runner.info)
    device = choose_device(load.settings, load.rank)
    while True:
        message = link.recv()  # Idle here, where there is no timeout.
        if isinstance(message, RunPlan):
            link.send(_guarded(partial(runner.run, message.plan, message.sampling)))
        else:
            link.send(_guarded(partial(_answer_heartbeat, device)))


def _load(load: LoadShard) -> LocalRunner:
    with as_load_error(f"cannot run {load.settings.model_id} at degree {load.degree}"):
        device = choose_device(load.settings, load.rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index or 0)
        os.environ["DS_ACCELERATOR"] = device.type
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=f"file://{load.rendezvous}",
            rank=load.rank,
            world_size=load.degree,
            timeout=_COLLECTIVE_TIMEOUT,
        )
        builder = RunnerBuilder(
            *load_shard(load, device), load.settings, load.max_length, load.degree
        )
        return builder.build()


def _answer_heartbeat(device: torch.device) -> None:
    present = torch.ones(1, device=device)
    dist.all_reduce(present)
    if present.item() != dist.get_world_size():
        raise RuntimeError("the ranks are in different collectives")


def _guarded(work: Callable[[], object]) -> object:
    """The result, or an exception that is sure to survive pickling."""
    try:
        return work()
    except CarpoolError as error:
        return error
    except Exception as error:
        if is_out_of_memory(error):
            return MemoryError()
        log.exception("This rank raised")
        return RuntimeError(f"{type(error).__name__} on a rank")


if __name__ == "__main__":
    try:
        main()
    except (EOFError, ConnectionError):
        os._exit(0)  # The parent has gone, and a tidy exit could wait on the other ranks.
