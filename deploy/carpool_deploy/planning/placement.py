"""Lays a model out on one instance type: the back end, the degree, and the room that is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from carpool.backends.choice import (
    Backend,
    Choice,
    Machine,
    carpool_obstacle,
    choose_backend,
    vllm_obstacle,
)
from carpool.backends.vllm.degrees import degree_problem
from carpool.distributed.degrees import highest_degree
from carpool.models import quantised
from carpool.platform.devices import gpu_dtype
from carpool.platform.units import GIB, MIB
from carpool.runner import memory
from carpool.settings import Settings
from carpool_deploy.planning.footprint import Footprint
from carpool_deploy.planning.instances import Instance

_CUDA_CONTEXT_BYTES = 768 * MIB
# With room for this many requests, another copy of the model is worth more than a higher degree.
_ENOUGH_REQUESTS = 16
# These are vLLM's own defaults, and the GPUs that its kernels need.
_VLLM_MEMORY_SHARE = 0.92
_VLLM_LIMITS = memory.PassLimits(rows=256, tokens=2048)
_VLLM_LIMITS_ON_LARGE_GPUS = memory.PassLimits(rows=1024, tokens=8192)
_VLLM_CAPABILITIES = {"mxfp4": (8, 0)}

StatedDegree = int | Literal["max"] | None


@dataclass(frozen=True)
class Placement:
    """How a model would be laid out on one instance type, and what it could then serve."""

    instance: str
    gpu: str
    gpus: int
    fits: bool
    why_not: str | None
    backend: Backend
    backend_reason: str
    advice: str | None
    dtype: str
    degree: int
    stages: int
    copies: int
    weight_bytes_per_gpu: int
    kv_tokens_per_copy: int
    concurrent_requests: int

    @property
    def choice(self) -> Choice:
        return Choice(self.backend, self.backend_reason, self.advice)


class _Memory(NamedTuple):
    """One GPU's memory under one back end."""

    weights: int
    spare: int
    kv_bytes_per_token: int
    max_rows: int


class Planner:
    """Places one model, with its settings and its length of request, on any instance type."""

    def __init__(
        self,
        footprint: Footprint,
        settings: Settings,
        length: int,
        has_module: Callable[[str], bool],
    ) -> None:
        self._footprint = footprint
        self._config = footprint.config
        self._settings = settings
        self._length = length
        self._has_module = has_module

    def place(self, instance: Instance, stated: StatedDegree = None) -> Placement:
        """With `backend=auto`, vLLM is tried only if Carpool's engine cannot serve there."""
        degree = stated if isinstance(stated, int) else 1
        settings = replace(self._settings, tensor_parallel_degree=degree)
        machine = Machine(self._has_module, instance.capability)
        choice = choose_backend(self._config, settings, machine)
        placed = self._best(instance, choice, stated)
        is_final = settings.backend != "auto" or vllm_obstacle(self._config, settings)
        if placed.fits or is_final or choice.backend == "vllm":
            return placed
        on_vllm = self._best(instance, Choice("vllm", "Carpool's engine would not fit"), stated)
        is_nearer = on_vllm.degree > placed.degree
        return on_vllm if on_vllm.fits or is_nearer else placed

    def _best(self, instance: Instance, choice: Choice, stated: StatedDegree) -> Placement:
        if isinstance(stated, int):
            return self._at_degree(instance, choice, stated)
        degrees = [
            degree
            for degree in range(1, instance.gpus + 1)
            if (stated or instance.gpus % degree == 0)
            and not self._degree_problem(instance, choice.backend, degree)
        ]
        options = [self._at_degree(instance, choice, degree) for degree in degrees or [1]]
        enough = _ENOUGH_REQUESTS * self._length
        roomy = (each for each in options if not stated and each.kv_tokens_per_copy >= enough)
        return next(roomy, options[-1])

    def _stages(self, backend: Backend) -> int:
        return self._settings.pipeline_parallel_degree if backend == "vllm" else 1

    def _degree_problem(self, instance: Instance, backend: Backend, degree: int) -> str | None:
        highest, reason = highest_degree(self._config)
        if degree * self._stages(backend) > instance.gpus:
            reason = f"{instance.name} has {instance.gpus} GPUs"
        elif backend == "vllm":
            return degree_problem(self._config, degree)
        elif degree <= highest:
            return None
        stages = f" with {self._stages(backend)} stages" if self._stages(backend) > 1 else ""
        return f"tensor_parallel_degree={degree}{stages} is too high: {reason}"

    def _at_degree(self, instance: Instance, choice: Choice, degree: int) -> Placement:
        backend, stages = choice.backend, self._stages(choice.backend)
        dtype = gpu_dtype(self._settings, instance.has_bfloat16, self._config)
        measure = self._vllm_memory if backend == "vllm" else self._carpool_memory
        used = measure(instance, dtype, degree)
        spare = used.spare
        if self._settings.kv_cache_mb:
            spare = min(spare, int(self._settings.kv_cache_mb * MIB))
        tokens = max(0, spare) // used.kv_bytes_per_token
        why_not = self._degree_problem(instance, backend, degree) or self._lack(instance, backend)
        if why_not:
            tokens = 0
        elif tokens < self._length:
            why_not = (
                f"at degree {degree}, its weights take {used.weights / GIB:.1f} of each GPU's "
                f"{instance.gpu_bytes / GIB:.1f} GiB, and KV memory holds {tokens:,} of a "
                f"request's {self._length:,} tokens"
            )
            if higher := self._why_no_higher(instance, backend, degree):
                why_not += f"; {higher}"
        copies = instance.gpus // (degree * stages)
        return Placement(
            instance=instance.name,
            gpu=instance.gpu,
            gpus=instance.gpus,
            fits=not why_not,
            why_not=why_not,
            backend=backend,
            backend_reason=choice.reason,
            advice=choice.advice,
            dtype=str(dtype).removeprefix("torch."),
            degree=degree,
            stages=stages,
            copies=copies,
            weight_bytes_per_gpu=used.weights,
            kv_tokens_per_copy=tokens,
            concurrent_requests=copies * min(used.max_rows, tokens // self._length),
        )

    def _why_no_higher(self, instance: Instance, backend: Backend, degree: int) -> str | None:
        most = instance.gpus // self._stages(backend)
        return self._degree_problem(instance, backend, most) if degree < most else None

    def _lack(self, instance: Instance, backend: Backend) -> str | None:
        """What keeps the back end from loading the model there, other than memory."""
        if backend == "carpool":
            machine = Machine(self._has_module, instance.capability)
            one_rank = replace(self._settings, tensor_parallel_degree=1)
            return carpool_obstacle(self._config, one_rank, machine)
        method = quantised.method(self._config) or self._settings.quantize or ""
        if instance.capability < (least := _VLLM_CAPABILITIES.get(method, (0, 0))):
            return f"vLLM needs compute capability {least[0]}.{least[1]} for {method} weights"
        if self._settings.dtype == "bfloat16" and not instance.has_bfloat16:
            return f"vLLM has no bfloat16 on a {instance.gpu}"
        return None

    def _carpool_memory(self, instance: Instance, dtype: torch.dtype, degree: int) -> _Memory:
        footprint, method = self._footprint, quantised.method(self._config)
        limits = memory.PassLimits.of(self._settings, on_gpu=True, packed=True)
        is_widened = (method == "fp8" and instance.capability < quantised.FP8_CAPABILITY) or (
            method == "mxfp4" and not self._has_module("kernels")
        )
        weights = footprint.weight_bytes(dtype, degree, is_widened)
        free = instance.gpu_bytes - _CUDA_CONTEXT_BYTES - weights
        spare = (
            free
            - memory.margin(free, on_gpu=True)
            - footprint.pass_bytes(dtype, degree, limits, "carpool")
        )
        return _Memory(weights, spare, footprint.kv_bytes_per_token(dtype, degree), limits.rows)

    def _vllm_memory(self, instance: Instance, dtype: torch.dtype, degree: int) -> _Memory:
        footprint, settings, options = self._footprint, self._settings, self._settings.other_options
        is_large = instance.gpu_bytes >= 70 * GIB and instance.gpu != "A100"
        usual = _VLLM_LIMITS_ON_LARGE_GPUS if is_large else _VLLM_LIMITS
        limits = memory.PassLimits(
            settings.max_batch_inputs or int(options.get("max_num_seqs", usual.rows)),
            settings.max_batch_tokens or usual.tokens,
        )
        stages, quantize = self._stages("vllm"), settings.quantize or options.get("quantization")
        weights = footprint.vllm_weight_bytes(dtype, degree, stages, quantize)
        share = float(options.get("gpu_memory_utilization", _VLLM_MEMORY_SHARE))
        working = _CUDA_CONTEXT_BYTES + footprint.pass_bytes(dtype, degree, limits, "vllm")
        has_fp8_kv = options.get("kv_cache_dtype", "").startswith("fp8")
        kv_dtype = torch.float8_e4m3fn if has_fp8_kv else dtype
        return _Memory(
            weights,
            int(share * instance.gpu_bytes) - weights - working,
            footprint.vllm_kv_bytes_per_token(kv_dtype, degree, stages),
            limits.rows,
        )
