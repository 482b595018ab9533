"""The generation loop: plan, run, apply."""

import logging
import time
from collections.abc import Iterator
from itertools import islice

from carpool.engine import PassReport
from carpool.errors import BadRequest, CarpoolError, Fault, TooBig
from carpool.generation.decoding import Decoding
from carpool.generation.fault_isolator import FaultIsolator
from carpool.generation.input_processor import InputProcessor
from carpool.generation.profile import ModelProfile
from carpool.generation.runner_loader import load_runner
from carpool.generation.scheduler_choice import make_scheduler
from carpool.generation.speculation import DraftTokens
from carpool.jobs.job import Job
from carpool.models.checkpoint import Checkpoint
from carpool.plans.sampling import SampledTokens, SamplingMetadata
from carpool.platform.devices import is_out_of_memory
from carpool.runner.base import Runner, RunnerLost
from carpool.scheduler.base import SchedulerOutput
from carpool.scheduler.cost_model import CostModel
from carpool.scheduler.sequence import Sequence
from carpool.settings import Settings

log = logging.getLogger(__name__)


class GenerationEngine:
    def __init__(self, profile: ModelProfile, runner: Runner, settings: Settings) -> None:
        self.runner = runner
        self.scheduler = make_scheduler(runner.info, profile.max_length, settings.prefix_caching)
        self._queue = FaultIsolator(self.scheduler)
        self._intake = InputProcessor(profile, self.scheduler, settings)
        self._by_sequence: dict[Sequence, Decoding] = {}
        self._by_job: dict[Job, list[Decoding]] = {}
        self._cost = CostModel()
        self._latency_ms = settings.max_latency_ms
        self._speculates = settings.speculation
        self._restarts_seen = 0
        self._ceilings_before: dict[Sequence, tuple[int, int]] = {}
        log.info(
            "%s runs %s; KV memory holds %d tokens, and an input with its answer may have %d",
            *(settings.model_name, runner.info.summary),
            *(runner.info.kv_tokens, self._intake.limit().tokens),
        )

    @classmethod
    def load(cls, checkpoint: Checkpoint, settings: Settings) -> "GenerationEngine":
        profile = ModelProfile.load(checkpoint, settings)
        return cls(profile, load_runner(checkpoint, settings, profile.max_length), settings)

    @property
    def max_rows(self) -> int:
        return self.scheduler.max_rows

    @property
    def max_tokens(self) -> int:
        return self.scheduler.max_tokens

    @property
    def memory_used(self) -> float:
        return self.scheduler.memory_used

    @property
    def fault(self) -> Fault | None:
        return self.runner.fault

    def gauges(self) -> dict[str, float]:
        return self._cost.gauges() | {"pass_token_budget": self.scheduler.token_budget}

    def set_limits(self, rows: int, tokens: int) -> None:
        self.scheduler.max_rows, self.scheduler.max_tokens = rows, tokens

    def prepare(self, job: Job) -> list[Decoding]:
        return self._intake.prepare(job)

    def add(self, prepared: list[Decoding]) -> None:
        self._by_job[prepared[0].job] = list(prepared)
        for decoding in prepared:
            self._by_sequence[decoding.sequence] = decoding
            self._queue.add(decoding.sequence)

    def step(self) -> PassReport:
        if self.runner.restarts != self._restarts_seen:  # Even while idle, that empties the KV.
            self._restarts_seen = self.runner.restarts
            self._queue.restart([])
        preempted_before = self.scheduler.preemptions
        step = self.scheduler.schedule()
        report = self._report(step, self.scheduler.preemptions - preempted_before)
        ready = {
            self._by_sequence[sequence]: self._by_sequence[sequence].draws()
            for sequence, granted in step.num_scheduled_tokens.items()
            if granted == sequence.num_uncomputed_tokens
        }
        draws = [draw for row in ready.values() for draw in row]
        guesses = DraftTokens(step, ready, self.scheduler, self._cost, self._speculates)
        started = time.perf_counter()
        try:
            picks = self.runner.run(step.plan, draws + guesses.draws)
        except RunnerLost as lost:
            report.changed = self._abandon(step, lost)
            return report
        except Exception as error:
            if guesses.draws:  # They may be the cause, and are the first thing to give up.
                log.warning("Running without speculation: a pass raised %s", type(error).__name__)
                self._speculates = False
                self._queue.restart([])
            else:
                report.changed = self._recover(step, error)
            return report
        except BaseException:  # Ctrl-C in a notebook must not leave half-written KV behind.
            self._queue.restart([])
            raise
        self._cost.observe(step.tokens + len(guesses.draws), time.perf_counter() - started)
        if self._latency_ms:
            self.scheduler.latency_token_budget = self._cost.tokens_within(self._latency_ms / 1000)
        for sequence, granted in step.num_scheduled_tokens.items():
            sequence.num_computed_tokens += granted
        report.changed = self._apply(ready, iter(picks))
        for decoding, pick in guesses.confirmed(picks[len(draws) :]):
            self._advance(decoding, [pick])
        return report

    def cut_short(self, job: Job) -> None:
        for decoding in self._by_job[job]:
            decoding.cut_short()
        self.cancel(job)

    def cancel(self, job: Job) -> None:
        for decoding in list(self._by_job.get(job, ())):
            self._retire(decoding)

    def close(self) -> None:
        self.runner.close()

    def _report(self, step: SchedulerOutput, preemptions: int) -> PassReport:
        report = PassReport(preemptions=preemptions)
        for sequence, granted in step.num_scheduled_tokens.items():
            job = self._by_sequence[sequence].job
            if job.queue_ms is None and job not in report.tokens:
                job.cached_tokens = step.num_cached_tokens.get(sequence, 0)
            report.tokens[job] = report.tokens.get(job, 0) + granted * len(sequence.rows)
        return report

    def _apply(
        self, ready: dict[Decoding, list[SamplingMetadata]], picks: Iterator[SampledTokens]
    ) -> list[Job]:
        advanced, saw_nan = [], []
        for decoding, draws in ready.items():
            rows = list(islice(picks, len(draws)))
            if decoding.job.error:  # Another of its sequences has just failed.
                continue
            if None in rows:
                saw_nan.append(decoding)
                continue
            advanced.append(decoding)
            self._ceilings_before.pop(decoding.sequence, None)
            self._advance(decoding, rows)
        for decoding in advanced:
            self._queue.acquit(decoding.sequence)
        failed = self._isolate_nan(saw_nan) if saw_nan else []
        return list(dict.fromkeys([*(decoding.job for decoding in advanced), *failed]))

    def _advance(self, decoding: Decoding, rows: list[SampledTokens]) -> None:
        try:
            if not any(rows):
                raise BadRequest("the grammar and the parameters allow no next token")
            if decoding.advance([row or [] for row in rows], self.scheduler):
                self._retire(decoding)
        except Exception as error:
            self._fail(decoding.job, error)

    def _isolate_nan(self, decodings: list[Decoding]) -> list[Job]:
        """The NaN may have come through a shared prefix, so each gets a try on a clean cache."""
        first = decodings[0]
        if first.sequence is self._queue.on_trial:
            message = "the model's scores for this input are not finite; try a wider dtype"
            return self._fail_alone(first.job, CarpoolError(message))
        self._queue.restart([d.sequence for d in decodings if not d.job.error])
        return []

    def _recover(self, step: SchedulerOutput, error: Exception) -> list[Job]:
        """Only an input that fails by itself is failed. Returns that input, if this was one."""
        sequences, scheduler = list(step.num_scheduled_tokens), self.scheduler
        if is_out_of_memory(error):
            for sequence in sequences:
                ceilings = scheduler.max_rows, scheduler.max_tokens
                self._ceilings_before.setdefault(sequence, ceilings)
            if scheduler.shrink(step):
                log.warning(
                    "Out of memory; passes now hold at most %d rows and %d tokens",
                    *(scheduler.max_rows, scheduler.max_tokens),
                )
                self._queue.restart([])
                return []
            # It was this input and not the batch, so the others need not pay for it.
            scheduler.max_rows, scheduler.max_tokens = self._ceilings_before[sequences[0]]
            error = TooBig("the input does not fit in memory even by itself; shorten it")
        elif len(sequences) > 1:
            log.warning("A pass raised %s; trying its inputs one by one", type(error).__name__)
            self._queue.restart(sequences)
            return []
        return self._fail_alone(self._by_sequence[sequences[0]].job, error)

    def _abandon(self, step: SchedulerOutput, lost: RunnerLost) -> list[Job]:
        """A restart can take minutes, so callers are told now and can go elsewhere."""
        if lost.__cause__ and is_out_of_memory(lost.__cause__):
            self.scheduler.shrink(step)
        jobs = list(self._by_job)
        for job in jobs:
            self._fail(job, lost)
        self._queue.restart([])
        return jobs

    def _fail_alone(self, job: Job, error: Exception) -> list[Job]:
        self._fail(job, error)
        self._queue.restart([])
        return [job]

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, CarpoolError):
            log.error("An input failed", exc_info=error)
            error = CarpoolError(f"generation raised {type(error).__name__}; see the server's log")
        job.error = error
        self.cancel(job)

    def _retire(self, decoding: Decoding) -> None:
        self._queue.remove(decoding.sequence)
        del self._by_sequence[decoding.sequence]
        self._ceilings_before.pop(decoding.sequence, None)
        self._by_job[decoding.job].remove(decoding)
        if not self._by_job[decoding.job]:
            del self._by_job[decoding.job]
