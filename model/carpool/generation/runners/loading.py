"""Loads a model onto the fastest path that proves itself."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from carpool.batching.blocks import BLOCK_SIZE, blocks_for
from carpool.errors import SetupError
from carpool.generation.runners import memory, self_check
from carpool.generation.runners.kv import PagedKv
from carpool.generation.runners.packed import (
    NotApplicable,
    PackedModel,
    rope_depends_on_length,
    through_transformers,
    why_not_packable,
)
from carpool.generation.runners.padded import PaddedModel
from carpool.generation.runners.runner import LocalRunner, Traits
from carpool.generation.runners.self_check import SelfCheck
from carpool.generation.runners.speedups import lean, prepack
from carpool.hardware import choose_device, choose_dtype
from carpool.settings import Settings
from carpool.weights import explained, hub_options, load_pretrained

log = logging.getLogger(__name__)


class _FastPathFailed(SetupError):
    """Its message is the setting that turns the path off."""


def load_runner(location: str, settings: Settings, max_length: int) -> LocalRunner:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    while True:
        try:
            with explained(f"cannot run {settings.model_id}"):
                return _Builder(_load_model(location, settings), settings, max_length).build()
        except _FastPathFailed as failed:
            # The attempt may have changed the model, so start again from the checkpoint.
            settings = settings.model_copy(update={str(failed): False})


def _load_model(location: str, settings: Settings) -> Any:
    config = AutoConfig.from_pretrained(location, **hub_options(settings))
    device = choose_device(settings)
    options: dict[str, Any] = {"dtype": choose_dtype(settings, device, config)}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA leaves the cap out.
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return load_pretrained(auto_class, location, settings, **options).to(device)


class _Builder:
    def __init__(self, model: Any, settings: Settings, max_length: int) -> None:
        self._model = model
        self._device: torch.device = model.device
        self._dtype: torch.dtype = model.dtype
        self._settings = settings
        self._max_length = max_length
        self._in_use: list[str] = []

    @torch.inference_mode()
    def build(self) -> LocalRunner:
        check = SelfCheck(self._model)
        if self._wants("packing", why_not_packable(self._model)):
            return self._packed(check)
        return self._padded(check)

    def _packed(self, check: SelfCheck) -> LocalRunner:
        model = self._model
        with self._on_trial("packing"):
            kv = PagedKv(self_check.BLOCKS)
            packed = PackedModel(through_transformers(model), kv, self._device)
            check.packed(packed)
        if self._wants("lean_layers", lean.why_not(model)):
            with self._on_trial("lean_layers"):
                packed.forward = model = lean.LeanLlama(model)
                check.packed(packed)
        if self._wants("prepack_weights", prepack.why_not(self._device, self._dtype)):
            with self._on_trial("prepack_weights"):
                prepack.prepack_weights(model)
                check.packed(packed)
        traits = self._traits(kv.bytes_per_token, packed=True, may_pad=False)
        packed.kv = kv.resized(traits.kv_tokens // BLOCK_SIZE)
        return LocalRunner(packed, traits)

    def _padded(self, check: SelfCheck) -> LocalRunner:
        model = self._model
        padded, may_pad = self._best_padded_mode(check)
        if self._wants("prepack_weights", prepack.why_not(self._device, self._dtype)):
            with self._on_trial("prepack_weights"):
                prepack.prepack_weights(model)
                check.padded(padded, may_pad)
        bytes_per_token = memory.estimated_bytes_per_token(model.config, self._dtype)
        return LocalRunner(padded, self._traits(bytes_per_token, packed=False, may_pad=may_pad))

    def _best_padded_mode(self, check: SelfCheck) -> tuple[PaddedModel, bool]:
        modes = [(True, True), (True, False), (False, False)]
        if rope_depends_on_length(self._model.config.get_text_config()):
            del modes[0]
        for use_cache, may_pad in modes:
            padded = PaddedModel(self._model, use_cache)
            try:
                check.padded(padded, may_pad)
            except Exception as error:
                feature = "padding" if may_pad else "its cache" if use_cache else "batching"
                log.warning("The model failed its self-check with %s: %r", feature, error)
                continue
            return padded, may_pad
        raise SetupError(f"{self._settings.model_id} fails its self-check; try dtype=float32")

    def _wants(self, name: str, obstacle: str | None) -> bool:
        if getattr(self._settings, name) and obstacle:
            log.info("Running without %s: %s", name, obstacle)
        return bool(getattr(self._settings, name)) and not obstacle

    @contextmanager
    def _on_trial(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as obstacle:
            log.info("Running without %s: %s", name, obstacle)
            raise _FastPathFailed(name) from None
        except Exception as error:
            log.warning("Running without %s, which failed its self-check: %r", name, error)
            raise _FastPathFailed(name) from None
        self._in_use.append(name)

    def _traits(self, bytes_per_token: int, packed: bool, may_pad: bool) -> Traits:
        settings, on_gpu = self._settings, self._device.type == "cuda"
        max_rows = settings.max_batch_inputs or (256 if on_gpu else 64)
        max_tokens = settings.max_batch_tokens or (8192 if on_gpu else 512 if packed else 2048)
        fitting, resident = memory.kv_tokens(bytes_per_token, self._device, settings)
        usable = 2 * max(max_rows, 128) * blocks_for(self._max_length) * BLOCK_SIZE
        speedups = [name for name in self._in_use if name != "packing"]
        summary = (
            f"{'packed' if packed else 'padded'} on {self._device.type} in "
            f"{str(self._dtype).removeprefix('torch.')}"
            + (f" with {', '.join(speedups)}" if speedups else "")
        )
        return Traits(
            packed, may_pad, max_rows, max_tokens, min(fitting, usable), resident, summary
        )
