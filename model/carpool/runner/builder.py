"""Puts a loaded model on the fastest path that proves itself, and sizes its memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from carpool.attention.kv_cache import KvCache
from carpool.errors import NotApplicable, SetupError
from carpool.layers import linear_methods
from carpool.models import architecture, fused_llama
from carpool.models import native_llama as native_llama
from carpool.models.architecture import rope_depends_on_length
from carpool.models.transformers_forward import through_transformers, why_not_packable
from carpool.plans.blocks import BLOCK_SIZE, blocks_for
from carpool.platform.devices import has_triton, is_out_of_memory
from carpool.platform.units import MIB
from carpool.runner import cuda_graphs, memory
from carpool.runner.base import RunnerInfo
from carpool.runner.local import LocalRunner, PlannedModel, run_plan
from carpool.runner.packed_model import PackedModel
from carpool.runner.padded_model import PaddedModel
from carpool.runner.self_check import TOLERANCE, SelfCheck, check_native_sampler
from carpool.settings import Settings

log = logging.getLogger(__name__)

# The prefix cache gains little from more than this many full batches of full contexts.
_MOST_BATCHES_KEPT = 4


class FastPathFailed(SetupError):
    """Its message is the setting to turn off. The model may be half changed, so load it again."""


class Builder:
    """Takes the model apart; nothing else should hold on to it."""

    def __init__(
        self, model: Any, check: SelfCheck, settings: Settings, max_length: int, degree: int = 1
    ) -> None:
        self._model = model
        self._config = model.config
        self._check = check
        self._settings = settings
        self._max_length = max_length
        self._degree = degree
        self._device: torch.device = model.device
        self._dtype: torch.dtype = model.dtype
        self._on_gpu = self._device.type == "cuda"
        self._weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._in_use: list[str] = []
        self._rounded_to = linear_methods.rounding(settings, self._device, generates=True)
        self._linears = linear_methods.choose(settings, self._device, self._dtype, self._rounded_to)

    @torch.inference_mode()
    def build(self) -> LocalRunner:
        if self._wants("packing", why_not_packable(self._model)):
            return self._packed()
        return self._padded()

    def _packed(self) -> LocalRunner:
        check = self._check
        with self._on_trial("packing"):
            kv = KvCache(check.blocks)
            packed = PackedModel(through_transformers(self._model), kv, self._device)
            check.packed(packed)
        if self._wants("lean_layers", fused_llama.why_not(self._model)):
            with self._on_trial("lean_layers"):
                packed.forward = self._model = fused_llama.FusedLlama(self._model)
                check.packed(packed)
        if self._linears:
            with self._swapping_linears():
                if native_llama.applies_to(self._model):
                    packed.forward = native_llama.NativeLlama(self._model)
                check.packed(packed)
        if has_triton(self._device) and self._wants("triton_attention"):
            with self._on_trial("triton_attention"):
                from carpool.attention.triton_backend import TritonAttentionBackend

                packed.batch_type = TritonAttentionBackend
                check.packed(packed)
        info = self._size_memory(packed, kv.bytes_per_token, may_pad=False)
        packed.kv = kv.resized(max(check.blocks, info.kv_tokens // BLOCK_SIZE))
        if "triton_attention" in self._in_use and self._wants("cuda_graphs"):
            with self._on_trial("cuda_graphs"):
                longest = min(self._max_length, info.kv_tokens)
                packed.graphs = cuda_graphs.DecodeGraphs(
                    packed.forward, packed.kv, self._device, info.max_rows, longest
                )
                check.packed(packed)
        return LocalRunner(packed, info.using(self._in_use))

    def _padded(self) -> LocalRunner:
        padded, may_pad = self._best_padded_mode()
        if self._linears:
            with self._swapping_linears():
                self._check.padded(padded, may_pad)
        # Twice, because transformers copies a cache to grow or reorder it.
        per_token = 2 * architecture.kv_bytes_per_token(self._config, self._dtype, self._degree)
        return LocalRunner(
            padded, self._size_memory(padded, per_token, may_pad).using(self._in_use)
        )

    def _best_padded_mode(self) -> tuple[PaddedModel, bool]:
        modes = [(True, True), (True, False), (False, False)]
        if rope_depends_on_length(self._config.get_text_config()):
            del modes[0]
        for use_cache, may_pad in modes:
            padded = PaddedModel(self._model, use_cache)
            try:
                self._check.padded(padded, may_pad)
            except Exception as error:
                feature = "padding" if may_pad else "its cache" if use_cache else "batching"
                log.warning("The model failed its self-check with %s: %r", feature, error)
                continue
            return padded, may_pad
        fix = "tensor_parallel_degree=1" if self._degree > 1 else "dtype=float32"
        raise SetupError(f"{self._settings.model_id} fails its self-check; try {fix}")

    def _size_memory(self, model: PlannedModel, bytes_per_token: int, may_pad: bool) -> RunnerInfo:
        packed = isinstance(model, PackedModel)
        limits, free, per_pass = self._profile(model, packed)
        spare = free - memory.margin(free, self._on_gpu)
        spare = (spare if self._on_gpu else spare // self._degree) - per_pass
        fitting, resident = memory.kv_tokens(spare, bytes_per_token, self._on_gpu, self._settings)
        usable = _MOST_BATCHES_KEPT * max(64, limits.rows) * blocks_for(self._max_length)
        log.info(
            "%d MiB are free, and a pass of %d rows and %d tokens needs up to %d MiB",
            *(free / MIB, limits.rows, limits.tokens, per_pass / MIB),
        )
        return RunnerInfo(
            packed=packed,
            may_pad=may_pad,
            max_rows=limits.rows,
            max_tokens=limits.tokens,
            kv_tokens=min(fitting, usable * BLOCK_SIZE),
            resident_tokens=resident,
            kv_bytes_per_token=bytes_per_token,
            weight_bytes=(self._weight_bytes,),
            device=self._device.type,
            dtype=str(self._dtype).removeprefix("torch."),
        )

    def _profile(self, model: PlannedModel, packed: bool) -> tuple[memory.PassLimits, int, int]:
        """Halves the limits until the worst pass leaves room for keys and values."""
        limits = memory.PassLimits.of(self._settings, self._on_gpu, packed)
        while True:
            plan, draws = memory.worst_pass(
                limits, self._max_length, packed, self._config.is_encoder_decoder
            )
            # Ranks must all run the same passes, so only a lone runner may decide to try again.
            may_shrink = limits.tokens > BLOCK_SIZE and self._degree == 1
            try:
                free, needed = memory.measure(lambda: run_plan(model, plan, draws), self._device)  # noqa: B023
                if needed <= free // 2 or not may_shrink:
                    return limits, free, needed
            except Exception as error:
                if not is_out_of_memory(error) or not may_shrink:
                    raise
            limits = limits.halved()

    @contextmanager
    def _swapping_linears(self) -> Iterator[None]:
        assert self._linears
        name, make = self._linears
        with self._on_trial(name):
            linear_methods.replace_all(self._model, make)
            self._check.tolerance = TOLERANCE[self._rounded_to or self._dtype]
            yield
            if name == "native_kernels":
                check_native_sampler()
        if self._rounded_to:
            self._in_use.append(f"int{self._rounded_to.itemsize * 8} weights")

    def _wants(self, name: str, obstacle: str | None = None) -> bool:
        if getattr(self._settings, name) and obstacle:
            log.info("Running without %s: %s", name, obstacle)
        return bool(getattr(self._settings, name)) and not obstacle

    @contextmanager
    def _on_trial(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as obstacle:
            log.info("Running without %s: %s", name, obstacle)
            raise FastPathFailed(name) from None
        except Exception as error:
            log.warning("Running without %s, which failed its self-check: %r", name, error)
            raise FastPathFailed(name) from None
        self._in_use.append(name)
