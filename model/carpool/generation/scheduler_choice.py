"""Builds the scheduler that suits a loaded runner."""

from carpool.plans.blocks import BLOCK_SIZE
from carpool.runner.base import RunnerInfo
from carpool.scheduler.base import Scheduler
from carpool.scheduler.block_pool import BlockPool
from carpool.scheduler.packed import PackedScheduler
from carpool.scheduler.padded import PaddedScheduler


def make_scheduler(info: RunnerInfo, max_length: int, reuse_prefixes: bool) -> Scheduler:
    if not info.packed:
        return PaddedScheduler(
            info.kv_tokens, info.max_rows, info.max_tokens, max_length, info.max_padded_length
        )
    num_blocks = info.kv_tokens // BLOCK_SIZE
    pool = BlockPool(num_blocks, info.resident_tokens // BLOCK_SIZE, reuse_prefixes)
    return PackedScheduler(pool, info.max_rows, info.max_tokens)
