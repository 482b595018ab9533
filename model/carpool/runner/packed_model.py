"""Runs a transformers model on packed tokens, by standing in for its attention."""

import torch
from torch import Tensor

from carpool.attention.base import PackedBatch
from carpool.attention.kv_cache import KvCache
from carpool.attention.torch_backend import TorchAttentionBackend
from carpool.models.transformers_forward import Forward
from carpool.plans.forward import PackedPlan
from carpool.runner.cuda_graphs import DecodeGraphs


class PackedModel:
    def __init__(self, forward: Forward, kv: KvCache, device: torch.device) -> None:
        self.forward = forward
        self.kv = kv
        self.device = device
        self.batch_type: type[PackedBatch] = TorchAttentionBackend
        self.graphs: DecodeGraphs | None = None

    def logits(self, plan: PackedPlan) -> Tensor:
        self.kv.copy_blocks(plan.copies)
        if self.graphs and self.graphs.covers(plan.spans):
            return self.graphs.logits(plan.spans)
        return self.forward(self.batch_type(plan.spans, self.kv, self.device))
