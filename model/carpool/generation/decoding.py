"""How one sequence grows: the draws it asks for, and what it does with the picks."""

from abc import ABC, abstractmethod

from carpool.generation.grammars import Constraint
from carpool.generation.ngram_proposer import NgramProposer
from carpool.generation.output_processor import OutputProcessor
from carpool.generation.sampling_params import SamplingParams
from carpool.jobs.job import Answer, Job
from carpool.plans.sampling import SampledToken, SamplingMetadata
from carpool.scheduler.base import Scheduler
from carpool.scheduler.sequence import Row, Sequence


class Decoding(ABC):
    def __init__(self, job: Job, rules: SamplingParams, width: int) -> None:
        self.job = job
        self._rules = rules
        max_length = len(rules.start) + rules.max_new
        row = Row(list(rules.start), salt=job.parameters.cache_salt)
        self.sequence = Sequence(job.request_id, [row], max_length, width, rules.source)

    @abstractmethod
    def draws(self) -> list[SamplingMetadata]:
        """One for each row."""

    @abstractmethod
    def advance(self, picks: list[list[SampledToken]], scheduler: Scheduler) -> bool:
        """Takes each row's candidates, and says whether the sequence has ended."""

    def guess(self, cost_per_token: float) -> list[int]:
        """Tokens that may well come next."""
        return []

    def draw_after(self, guessed: list[int]) -> SamplingMetadata:
        raise NotImplementedError

    @abstractmethod
    def cut_short(self) -> None: ...


class SingleRow(Decoding):
    """Greedy search or sampling."""

    def __init__(
        self, job: Job, rules: SamplingParams, number: int, constraint: Constraint | None
    ) -> None:
        super().__init__(job, rules, width=1)
        self._number = number
        self._constraint = constraint
        self._answer: Answer = job.answers[number]
        self._writer = OutputProcessor(self._answer, rules)
        self._lookup = NgramProposer()

    def draws(self) -> list[SamplingMetadata]:
        allowed = self._constraint.allowed if self._constraint else None
        return [self._rules.draw(self.sequence.rows[0].tokens, self._number, allowed)]

    def advance(self, picks: list[list[SampledToken]], scheduler: Scheduler) -> bool:
        pick = picks[0][0]
        self.sequence.rows[0].tokens.append(pick.token)
        if self._constraint:
            self._constraint.advance(pick.token)
        self._writer.add(pick, bool(self._constraint and self._constraint.is_complete))
        return self._answer.finish_reason is not None

    def guess(self, cost_per_token: float) -> list[int]:
        if self._constraint:  # Its mask for a later token is not known yet.
            return []
        room = self.sequence.max_length - self.sequence.length - 1
        return self._lookup.guess(self.sequence.rows[0].tokens, cost_per_token)[:room]

    def draw_after(self, guessed: list[int]) -> SamplingMetadata:
        return self._rules.draw(self.sequence.rows[0].tokens + guessed, self._number)

    def cut_short(self) -> None:
        self._writer.cut_short()
