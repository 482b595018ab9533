"""The loop for models that answer in one pass: group rows, run them, hand the outputs back."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from carpool.engine import PassReport
from carpool.errors import CarpoolError, Fault, TooBig
from carpool.jobs.encoding import to_json
from carpool.jobs.job import Job
from carpool.platform.devices import is_out_of_memory
from carpool.scheduler.cost_model import CostModel
from carpool.scheduler.one_pass import EncodedRow, RowQueue
from carpool.settings import Settings
from carpool.tasks.decoder_pool import DecoderPool
from carpool.tasks.executors.choice import load_executor
from carpool.tasks.task import Encoded, Task

log = logging.getLogger(__name__)

DEFAULT_LATENCY_MS = 2000


@dataclass(eq=False)
class _Work:
    job: Job
    encode: Callable[[], Encoded]
    encoded: Encoded | None = None
    outputs: dict[EncodedRow, Any] = field(default_factory=dict)


class OnePassEngine:
    memory_used = 0.0
    fault: Fault | None = None

    def __init__(self, task: Task[Any], settings: Settings) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        if settings.tensor_parallel_degree not in (1, "max"):
            log.warning(
                "A %s model is not split, so tensor_parallel_degree is unused", settings.task
            )
        self._task = task
        self.executor = executor = load_executor(task)
        self.max_rows = settings.max_batch_inputs or (256 if executor.on_gpu else 64)
        self.max_tokens = settings.max_batch_tokens or (16384 if executor.on_gpu else 1024)
        self._latency = (settings.max_latency_ms or DEFAULT_LATENCY_MS) / 1000
        self._cost = CostModel()
        self._queue = RowQueue()
        self._decoders = DecoderPool()
        self._replicas = ThreadPoolExecutor(executor.replicas, "replica")
        self._work: dict[Job, _Work] = {}
        self._owners: dict[EncodedRow, _Work] = {}
        self._retries: deque[list[EncodedRow]] = deque()
        self._ceilings_before = self.max_rows, self.max_tokens
        log.info("%s does %s, %s", settings.model_name, settings.task, executor.summary)

    def gauges(self) -> dict[str, float]:
        return self._cost.gauges() | {"pass_token_budget": self._token_budget()}

    def set_limits(self, rows: int, tokens: int) -> None:
        self.max_rows, self.max_tokens = rows, tokens

    def prepare(self, job: Job) -> _Work:
        options = self._task.read_options(job.options)
        work = _Work(job, partial(self._task.encode, job.prompt, options))
        if not self._task.decodes_media:
            work.encoded = work.encode()
            job.prompt_tokens = sum(item.length for item in work.encoded.items)
        return work

    def add(self, prepared: _Work) -> None:
        self._work[prepared.job] = prepared
        if prepared.encoded:
            self._enqueue(prepared, prepared.encoded)
        else:
            self._decoders.add(prepared.job, prepared.encode)

    def step(self) -> PassReport:
        report = PassReport()
        if self._task.decodes_media:
            self._take_decoded(report)
        batches = [batch for _ in range(self.executor.replicas) if (batch := self._next_batch())]
        for item in (item for batch in batches for item in batch):
            job = self._owners[item].job
            report.tokens[job] = report.tokens.get(job, 0) + item.length
        spread = map if len(batches) < 2 else self._replicas.map
        for batch, outcome in zip(
            batches, list(spread(self._run, batches, range(len(batches)))), strict=True
        ):
            if isinstance(outcome, Exception):
                self._recover(batch, outcome, report)
            else:
                self._deliver(batch, outcome, report)
        return report

    def cut_short(self, job: Job) -> None:
        """There is no part of an answer to give."""
        self._fail(job, CarpoolError("the deadline passed"), PassReport())

    def cancel(self, job: Job) -> None:
        work = self._work.pop(job, None)
        for item in work.encoded.items if work and work.encoded else ():
            self._queue.discard(item)
            del self._owners[item]

    def close(self) -> None:
        self._decoders.close()
        self._replicas.shutdown()

    def _enqueue(self, work: _Work, encoded: Encoded) -> None:
        work.encoded = encoded
        for item in encoded.items:
            item.request_id = work.job.request_id
            self._owners[item] = work
            self._queue.add(item)

    def _take_decoded(self, report: PassReport) -> None:
        wanted = max(0, self.max_rows - len(self._queue))
        for job, decoding in self._decoders.collect(wanted, ahead=self.max_rows).items():
            if job in self._work:
                try:
                    self._enqueue(self._work[job], decoding.result())
                except Exception as error:
                    self._fail(job, error, report)

    def _token_budget(self) -> float:
        return min(self.max_tokens, self._cost.tokens_within(self._latency))

    def _next_batch(self) -> list[EncodedRow]:
        while self._retries:
            if batch := [item for item in self._retries.popleft() if item in self._owners]:
                return batch
        if not self._queue:
            return []
        self._ceilings_before = self.max_rows, self.max_tokens
        if costs := self.executor.costs:
            return self._queue.take_for_shapes(
                costs, self.max_rows, self.max_tokens, self._latency / 2
            )
        padding = self._cost.overhead_tokens if self.executor.may_pad else 0
        return self._queue.take(self.max_rows, self._token_budget(), padding)

    def _run(self, batch: list[EncodedRow], replica: int) -> list[Any] | Exception:
        started = time.perf_counter()
        try:
            with torch.inference_mode():
                outputs = self.executor.run(batch, replica)
        except Exception as error:
            return error
        if not replica:
            self._cost.observe(_padded_tokens(batch), time.perf_counter() - started)
        return outputs

    def _deliver(self, batch: list[EncodedRow], outputs: list[Any], report: PassReport) -> None:
        for item, output in zip(batch, outputs, strict=True):
            work = self._owners.get(item)
            if not work or not work.encoded:  # Another of its rows has failed.
                continue
            work.outputs[item] = output
            if len(work.outputs) < len(work.encoded.items):
                continue
            try:
                result = work.encoded.finish([work.outputs[own] for own in work.encoded.items])
                _require_finite(result)
            except Exception as error:
                self._fail(work.job, error, report)
                continue
            work.job.result = result
            self.cancel(work.job)
            report.changed.append(work.job)

    def _recover(self, batch: list[EncodedRow], error: Exception, report: PassReport) -> None:
        """A failed pass is halved until the row at fault is alone."""
        half = len(batch) // 2
        if half:
            self._retries.extendleft([batch[half:], batch[:half]])
            if is_out_of_memory(error):
                self.max_rows = min(self.max_rows, half)
                self.max_tokens = min(self.max_tokens, _padded_tokens(batch) // 2)
                log.warning(
                    "Out of memory; passes now hold at most %d rows and %d tokens",
                    *(self.max_rows, self.max_tokens),
                )
        elif batch[0] in self._owners:
            if is_out_of_memory(error):  # It was this input, so the others need not pay for it.
                self.max_rows, self.max_tokens = self._ceilings_before
                error = TooBig("the input does not fit in memory even by itself")
            self._fail(self._owners[batch[0]].job, error, report)

    def _fail(self, job: Job, error: Exception, report: PassReport) -> None:
        if not isinstance(error, CarpoolError):
            log.error("An input failed", exc_info=error)
            error = CarpoolError(f"the model raised {type(error).__name__}; see the server's log")
        job.error = error
        self.cancel(job)
        report.changed.append(job)


def _padded_tokens(batch: list[EncodedRow]) -> int:
    return len(batch) * max(item.length for item in batch)


def _require_finite(result: object) -> None:
    """Checked per input, or one NaN would spoil the JSON of a whole list."""
    try:
        to_json(result)
    except ValueError:
        raise CarpoolError(
            "the model's output for this input is not finite; try a wider dtype"
        ) from None
