"""Runs packed plans: a forward pass, an attention back end and a KV cache, put together."""

import torch
from torch import Tensor

from carpool.attention.base import AttentionBackend
from carpool.attention.batch import PackedBatch
from carpool.attention.kv_cache import KvCache
from carpool.attention.torch_backend import TorchAttentionBackend
from carpool.models.transformers_forward import Forward
from carpool.plans.forward import PackedPlan
from carpool.runner.cuda_graphs import PassGraphs


class PackedModel:
    """A model over paged KV memory. The builder swaps its parts for faster ones."""

    def __init__(self, forward: Forward, kv: KvCache, device: torch.device) -> None:
        self.forward = forward
        self.kv = kv
        self.device = device
        self.backend: type[AttentionBackend] = TorchAttentionBackend
        self.graphs: PassGraphs | None = None
        self.last_tokens = torch.zeros(0, dtype=torch.int64, device=device)
        """The token that each row of the last pass got. The host may not have seen it yet."""

    def logits(self, plan: PackedPlan) -> Tensor:
        self.kv.copy_blocks(plan.copies)
        last_tokens = self.last_tokens if plan.has_pending_tokens else None
        if self.graphs and self.graphs.covers(plan.spans):
            return self.graphs.logits(plan.spans, last_tokens)
        batch = PackedBatch(plan.spans, self.device)
        if last_tokens is not None:
            batch.fill_pending_tokens(last_tokens)
        return self.forward(batch, self.backend(batch, self.kv))
