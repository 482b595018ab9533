"""Puts a loaded model on the fastest path that passes the self-check, and sizes its memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from carpool.attention import native_backend
from carpool.attention.base import AttentionBackend, AttentionOptions
from carpool.attention.batch import PackedBatch
from carpool.attention.device_table import DeviceTable
from carpool.attention.kv_cache import KvCache
from carpool.attention.self_check import check_backend
from carpool.errors import Mismatch, NotApplicable, SetupError
from carpool.layers import linear_methods
from carpool.models import architecture, decoder, native_forward
from carpool.models.placement import weight_bytes
from carpool.models.torch_forward import TorchForward
from carpool.models.transformers_forward import through_transformers, why_not_packable
from carpool.plans.blocks import BLOCK_SIZE, blocks_for
from carpool.plans.forward import Span
from carpool.platform.devices import has_triton, is_asynchronous
from carpool.platform.units import MIB
from carpool.runner import memory
from carpool.runner.base import RunnerInfo
from carpool.runner.cuda_graphs import PassGraphs
from carpool.runner.fallbacks import trying
from carpool.runner.invariance import check_invariance
from carpool.runner.local import LocalRunner, PlannedModel
from carpool.runner.packed_model import PackedModel
from carpool.runner.padded_model import PaddedModel
from carpool.runner.sampler import SamplerKernel
from carpool.runner.self_check import SelfCheck, check_sampler
from carpool.settings import Settings

log = logging.getLogger(__name__)

# The prefix cache gains little from more than this many full batches of full contexts.
_MOST_BATCHES_KEPT = 4
# The runner's summary already says these in other words.
_NOT_LISTED = ("packing", "quantize")
# A larger pass takes the device longer than it takes the host to launch it.
_GRAPH_TOKENS = 512
# In a capture, transformers copies an expert's weights for each token that is routed to it.
_GRAPH_TOKENS_WITH_EXPERTS = 8
_NATIVE_CHECK_VOCABULARY = 300


class RunnerBuilder:
    """Turns a transformers model into a runner, one checked speed-up at a time.

    It takes the model apart, so nothing else should hold on to it.
    """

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
        self._vocab_size: int = self._config.get_text_config(decoder=True).vocab_size
        self._weight_bytes = weight_bytes(model)
        self._has_experts = any(parameter.ndim == 3 for parameter in model.parameters())
        self._speedups: list[str] = []
        self._sampler: SamplerKernel = "torch"
        self._is_packed = self._wants("packing", why_not_packable(model, max_length))
        self._is_fused = self._is_packed and self._wants("lean_layers", decoder.why_not(model))
        self._is_invariant = self._wants_invariance()
        self._linear_method = linear_methods.choose(
            settings, self._device, self._dtype, generates=True, is_invariant=self._is_invariant
        )

    @torch.inference_mode()
    def build(self) -> LocalRunner:
        model, info = self._build_packed() if self._is_packed else self._build_padded()
        speedups = dict.fromkeys(name for name in self._speedups if name not in _NOT_LISTED)
        info = replace(info, speedups=tuple(speedups))
        return LocalRunner(model, info, self._device, self._sampler)

    def _wants_invariance(self) -> bool:
        """Unless it is set, it is on wherever the Triton kernels can give it at full speed."""
        asked, obstacle = self._settings.batch_invariant, None
        on_triton = has_triton(self._device) and self._settings.triton_attention
        if not self._is_fused:
            obstacle = "it needs lean_layers, since torch's own operations vary with the batch"
        elif self._on_gpu and not on_triton:
            obstacle = "it needs triton_attention"
        if asked and obstacle:
            raise SetupError(f"batch_invariant cannot be honoured: {obstacle}; or use backend=vllm")
        if asked is not None or not has_triton(self._device):
            return bool(asked)
        if self._on_gpu and torch.cuda.get_device_capability(self._device) < (8, 0):
            obstacle = "Triton uses no tensor cores on this GPU; set it to true to have it anyway"
        if obstacle:
            log.info("Running without batch_invariant: %s", obstacle)
        return on_triton and not obstacle

    def _build_packed(self) -> tuple[PlannedModel, RunnerInfo]:
        check = self._check
        with self._trying("packing"):
            kv = KvCache(check.num_blocks)
            packed = PackedModel(through_transformers(self._model), kv, self._device)
            layer_options = _layer_options(packed)
            self._use_backend(packed, packed.backend, layer_options)
            check.packed(packed)
        if self._is_fused:
            with self._trying("lean_layers"):
                self._model = decoder.Decoder(self._model)
                packed.forward = TorchForward(self._model)
                # A window can be too long for the check's sequences to show a mistake.
                if _layer_options(packed) != layer_options:
                    raise Mismatch("its windows or scales differ from the plain model's")
                check.packed(packed)
        if method := self._linear_method:
            with self._converting_linears(method):
                check.packed(packed, method.rounded_to)
        self._choose_attention(packed, layer_options)
        info = self._size_memory(packed, kv.bytes_per_token, max_padded_length=0)
        packed.kv = kv.resized(max(check.num_blocks, info.kv_tokens // BLOCK_SIZE))
        if "triton_attention" in self._speedups:
            width = max(check.num_blocks, blocks_for(min(self._max_length, info.kv_tokens)))
            packed.kv.table = DeviceTable(info.max_rows, width, self._device)
            if self._wants("cuda_graphs"):
                self._capture_graphs(packed, info)
        if self._is_invariant:
            with self._trying("batch_invariant"):
                check_invariance(packed, info, self._vocab_size, self._max_length)
        return packed, replace(info, is_asynchronous=is_asynchronous(self._device))

    def _choose_attention(self, packed: PackedModel, layer_options: list[AttentionOptions]) -> None:
        """Moves the model from torch's attention to a faster back end, where there is one."""
        if "native_kernels" in self._speedups:
            if obstacle := native_backend.why_not(packed.kv, layer_options):
                log.info("Running without the native attention: %s", obstacle)
                return
            with self._trying("native_kernels"):
                self._use_backend(packed, native_backend.NativeAttentionBackend, layer_options)
                if native_forward.applies_to(self._model):
                    packed.forward = native_forward.NativeForward(self._model)
                self._check.packed(packed)
        elif has_triton(self._device) and self._wants("triton_attention"):
            with self._trying("triton_attention"):
                from carpool.attention.triton_backend import TritonAttentionBackend
                from carpool.models.triton_forward import TritonForward

                self._use_backend(packed, TritonAttentionBackend, layer_options)
                if self._is_fused:
                    packed.forward = TritonForward(self._model)
                self._check.packed(packed)
                self._sampler = "triton"
                check_sampler(self._sampler, self._device, self._vocab_size)

    def _capture_graphs(self, packed: PackedModel, info: RunnerInfo) -> None:
        most = (
            _GRAPH_TOKENS_WITH_EXPERTS if self._has_experts else max(_GRAPH_TOKENS, info.max_rows)
        )
        with trying("cuda_graphs"):
            try:
                packed.graphs = PassGraphs(
                    packed.forward,
                    packed.kv,
                    self._device,
                    info.max_rows,
                    min(most, info.max_tokens),
                )
            except NotApplicable as obstacle:  # Nothing has changed, so nothing is loaded again.
                log.info("Running without cuda_graphs: %s", obstacle)
                return
            self._check.packed(packed)
        self._speedups.append("cuda_graphs")

    def _use_backend(
        self,
        packed: PackedModel,
        backend: type[AttentionBackend],
        layer_options: list[AttentionOptions],
    ) -> None:
        """Checks the back end on each kind of layer that the model has."""
        heads = self._config.get_text_config().num_attention_heads
        heads_per_kv_head = max(1, heads // architecture.kv_heads(self._config))
        like_keys = (key_cache for key_cache, _ in packed.kv.layers)
        for options, key_cache in dict(zip(layer_options, like_keys, strict=True)).items():
            check_backend(backend, key_cache, heads_per_kv_head, options, self._max_length)
        packed.backend = backend

    def _build_padded(self) -> tuple[PlannedModel, RunnerInfo]:
        padded, may_pad = self._best_padded_mode()
        if method := self._linear_method:
            with self._converting_linears(method):
                self._check.padded(padded, may_pad, method.rounded_to)
        # This is doubled because transformers copies a cache to grow or reorder it.
        per_token = 2 * architecture.kv_bytes_per_token(self._config, self._dtype, self._degree)
        thresholds = architecture.index_thresholds(self._config.get_text_config(), self._max_length)
        max_padded_length = min(thresholds.values(), default=self._max_length + 1) - 1
        return padded, self._size_memory(padded, per_token, max_padded_length if may_pad else 0)

    def _best_padded_mode(self) -> tuple[PaddedModel, bool]:
        modes = [(True, True), (True, False), (False, False)]
        if architecture.rope_depends_on_length(self._config.get_text_config()):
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

    def _size_memory(
        self, model: PlannedModel, bytes_per_token: int, max_padded_length: int
    ) -> RunnerInfo:
        packed = isinstance(model, PackedModel)
        limits, free, per_pass = memory.profile(
            partial(
                memory.run_worst_pass,
                model,
                self._sampler,
                self._max_length,
                self._config.is_encoder_decoder,
            ),
            memory.PassLimits.of(self._settings, self._on_gpu, packed),
            self._device,
            # Ranks must all run the same passes, so only a lone runner may decide to try again.
            may_shrink=self._degree == 1,
        )
        spare = free - memory.margin(free, self._on_gpu)
        spare = (spare if self._on_gpu else spare // self._degree) - per_pass
        fitting, resident = memory.kv_tokens(spare, bytes_per_token, self._on_gpu, self._settings)
        usable = _MOST_BATCHES_KEPT * max(64, limits.rows) * blocks_for(self._max_length)
        log.info(
            "%d MiB are free, and a pass of %d rows and %d tokens needs up to %d MiB",
            free / MIB,
            limits.rows,
            limits.tokens,
            per_pass / MIB,
        )
        return RunnerInfo(
            packed=packed,
            max_padded_length=max_padded_length,
            max_rows=limits.rows,
            max_tokens=limits.tokens,
            kv_tokens=min(fitting, usable * BLOCK_SIZE),
            resident_tokens=resident,
            kv_bytes_per_token=bytes_per_token,
            weight_bytes=(self._weight_bytes,),
            device=self._device.type,
            dtype=str(self._dtype).removeprefix("torch."),
        )

    @contextmanager
    def _converting_linears(self, method: linear_methods.LinearMethod) -> Iterator[None]:
        with self._trying(method.setting):
            if not method.convert(self._model) and self._settings.quantize:
                raise Mismatch("the model has no plain linear layer to round")
            yield
            if method.setting == "native_kernels":
                self._sampler = "native"
                check_sampler(self._sampler, self._device, _NATIVE_CHECK_VOCABULARY)
        if method.rounded_to:
            self._speedups.append(f"int{method.rounded_to.itemsize * 8} weights")

    def _wants(self, setting: str, obstacle: str | None = None) -> bool:
        is_on = bool(getattr(self._settings, setting))
        if is_on and obstacle:
            log.info("Running without %s: %s", setting, obstacle)
        return is_on and not obstacle

    @contextmanager
    def _trying(self, setting: str) -> Iterator[None]:
        with trying(setting, setting == "batch_invariant" and bool(self._settings.batch_invariant)):
            yield
        self._speedups.append(setting)


def _layer_options(model: PackedModel) -> list[AttentionOptions]:
    """Runs one token, to see what each layer asks of attention."""
    batch = PackedBatch([Span([0], 0, [0], sampled=True)], model.device)
    attention = model.backend(batch, model.kv)
    model.forward(batch, attention)
    return attention.layer_options
