"""The generation loop: schedule, run, update."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from carpool.engine import PassReport
from carpool.errors import BadRequest, Fault
from carpool.generation.decoding import Decoding
from carpool.generation.grammars import NO_NEXT_TOKEN
from carpool.generation.input_processor import InputProcessor
from carpool.generation.profile import ModelProfile
from carpool.generation.recovery import Failures, FaultIsolator, as_input_error
from carpool.generation.runner_loader import load_runner
from carpool.generation.scheduler_choice import make_scheduler
from carpool.generation.speculation import DraftTokens, propose_drafts
from carpool.jobs.job import Job
from carpool.models.checkpoint import Checkpoint
from carpool.plans.forward import PackedPlan
from carpool.plans.sampling import SampledToken, SampledTokens
from carpool.runner.base import Runner
from carpool.scheduler.backoff import BatchLimits
from carpool.scheduler.base import SchedulerOutput
from carpool.scheduler.cost_model import CostModel
from carpool.scheduler.sequence import Sequence
from carpool.settings import Settings

log = logging.getLogger(__name__)

# A beam search has no text until it ends, and then all of it. A step writes this many tokens.
_WRITTEN_TOKENS_PER_STEP = 4096


@dataclass(frozen=True)
class _Batch:
    """What one step has scheduled."""

    output: SchedulerOutput
    sampling: list[Decoding]
    """The decodings whose last known token is in the pass, so that they get a new one."""
    drafts: list[DraftTokens]


class GenerationEngine:
    """The engine for models that generate text: a scheduler in front of a runner."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        profile = ModelProfile.load(checkpoint, settings)
        runner, self.fallbacks = load_runner(checkpoint, settings, profile.max_length)
        self.runner: Runner = runner
        self.scheduler = make_scheduler(runner.info, profile.max_length, settings.prefix_caching)
        self._settings = settings
        self._input_processor = InputProcessor(profile, self.scheduler.capacity, settings)
        self._by_sequence: dict[Sequence, Decoding] = {}
        self._by_job: dict[Job, dict[Decoding, None]] = {}
        self._writing: dict[Job, Iterator[int]] = {}
        self._isolator = FaultIsolator(self.scheduler, self._by_sequence.keys())
        self._cost = CostModel()
        self._restarts_seen = 0
        self._preemptions_seen = 0
        log.info(
            "%s runs %s; KV memory holds %d tokens, and an input with its answer may have %d",
            settings.model_name,
            runner.info.summary,
            runner.info.kv_tokens,
            self._input_processor.limit().tokens,
        )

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
        self._isolator.set_limits(BatchLimits(rows, tokens))

    def prepare(self, job: Job) -> list[Decoding]:
        return self._input_processor.prepare(job)

    def add(self, prepared: list[Decoding]) -> None:
        self._by_job[prepared[0].job] = dict.fromkeys(prepared)
        for decoding in prepared:
            self._by_sequence[decoding.sequence] = decoding
            self.scheduler.add(decoding.sequence)

    def step(self) -> PassReport:
        report = PassReport()
        if self._by_sequence:
            batch = self._schedule(report)
            if (sampled := self._run(batch, report)) is not None:
                self._update(batch, sampled, report)
        self._write_ended_searches(report)
        return report

    def cut_short(self, job: Job) -> None:
        for decoding in list(self._by_job.get(job, ())):
            self._finish(decoding)

    def cancel(self, job: Job) -> None:
        self._writing.pop(job, None)
        for decoding in list(self._by_job.get(job, ())):
            self._remove(decoding)

    def close(self) -> None:
        self.runner.close()

    def _schedule(self, report: PassReport) -> _Batch:
        if self.runner.restarts != self._restarts_seen:  # A restart while idle empties the KV too.
            self._restarts_seen = self.runner.restarts
            self.scheduler.reset()
        output = self.scheduler.schedule()
        report.preemptions = self.scheduler.preemptions - self._preemptions_seen
        self._preemptions_seen = self.scheduler.preemptions
        sampling = []
        for sequence, count in output.num_scheduled_tokens.items():
            decoding = self._by_sequence[sequence]
            job = decoding.job
            if job.queue_ms is None and job not in report.tokens:
                job.cached_tokens = sequence.num_cached_tokens
            report.tokens[job] = report.tokens.get(job, 0) + count * len(sequence.rows)
            if count == sequence.num_uncomputed_tokens:
                sampling.append(decoding)
        drafts = []
        if self._settings.speculation:
            drafts = propose_drafts(output, sampling, self.scheduler, self._cost)
        return _Batch(output, sampling, drafts)

    def _run(self, batch: _Batch, report: PassReport) -> Iterator[SampledTokens] | None:
        """Returns the tokens of each sampled row and then of each draft, or `None` on a fault."""
        plan = batch.output.plan
        draft_spans = [span for draft in batch.drafts for span in draft.spans]
        if isinstance(plan, PackedPlan):
            plan = replace(plan, spans=plan.spans + draft_spans)
        sampling = [row for decoding in batch.sampling for row in decoding.sampling_metadata()]
        sampling += [row for draft in batch.drafts for row in draft.sampling]
        started = time.perf_counter()
        try:
            sampled = self.runner.run(plan, sampling)
        except Exception as error:
            for draft in batch.drafts:
                draft.decoding.may_speculate = False
            self._fail(self._isolator.after_error(batch.output, error, bool(batch.drafts)), report)
            return None
        except BaseException:  # Ctrl-C in a notebook must not leave half-written KV behind.
            self.scheduler.roll_back(batch.output)
            raise
        self._cost.observe(
            batch.output.num_tokens + len(draft_spans), time.perf_counter() - started
        )
        if goal_ms := self._settings.max_latency_ms:
            self.scheduler.latency_token_budget = self._cost.tokens_within(goal_ms / 1000)
        return iter(sampled)

    def _update(self, batch: _Batch, sampled: Iterator[SampledTokens], report: PassReport) -> None:
        self.scheduler.commit(batch.output)
        self._isolator.after_good_pass()
        for decoding in batch.sampling:
            rows = list(islice(sampled, len(decoding.sequence.rows)))
            finite_rows = [row for row in rows if row is not None]
            if decoding.job.error:  # Another of its sequences has just failed.
                continue
            if len(finite_rows) < len(rows):
                self._fail(self._isolator.after_nan(decoding.sequence), report)
            else:
                self._advance(decoding, finite_rows, report)
        for draft in batch.drafts:
            for row in draft.accept(list(islice(sampled, len(draft.tokens))), self.scheduler):
                self._advance(draft.decoding, [row], report)

    def _advance(
        self, decoding: Decoding, rows: list[list[SampledToken]], report: PassReport
    ) -> None:
        try:
            if not any(rows):
                raise BadRequest(NO_NEXT_TOKEN)
            if continuation := decoding.update(rows):
                self.scheduler.append_tokens(decoding.sequence, *continuation)
                self._isolator.after_token(decoding.sequence)
            else:
                self._finish(decoding)
            report.changed[decoding.job] = None
        except Exception as error:
            self._fail({decoding.sequence: error}, report)

    def _finish(self, decoding: Decoding) -> None:
        if rest := decoding.finish():
            self._writing[decoding.job] = rest
        self._remove(decoding)

    def _write_ended_searches(self, report: PassReport) -> None:
        """The searches that have ended share the step's allowance evenly."""
        for job, writing in list(self._writing.items()):
            allowance = _WRITTEN_TOKENS_PER_STEP // len(self._writing)
            for num_tokens in writing:
                allowance -= num_tokens
                if allowance <= 0 and not job.done:
                    break
            else:
                del self._writing[job]
            report.changed[job] = None

    def _fail(self, failures: Failures, report: PassReport) -> None:
        jobs = {self._by_sequence[sequence].job: error for sequence, error in failures.items()}
        for job, error in jobs.items():
            job.error = as_input_error(error)
            self.cancel(job)
            report.changed[job] = None

    def _remove(self, decoding: Decoding) -> None:
        self.scheduler.remove(decoding.sequence)
        self._isolator.forget(decoding.sequence)
        del self._by_sequence[decoding.sequence]
        del self._by_job[decoding.job][decoding]
        if not self._by_job[decoding.job]:
            del self._by_job[decoding.job]
