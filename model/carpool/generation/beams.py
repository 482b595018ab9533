"""Beam search, a step at a time, with the same choices as transformers makes."""

from typing import NamedTuple

from carpool.generation.decoding import Decoding
from carpool.generation.output_processor import OutputProcessor
from carpool.generation.sampling_params import SamplingParams
from carpool.jobs.job import Job
from carpool.plans.sampling import SampledToken, SamplingMetadata
from carpool.scheduler.base import Scheduler


class _Beam(NamedTuple):
    score: float
    picks: tuple[SampledToken, ...] = ()
    parent: int = 0


class BeamSearch(Decoding):
    def __init__(self, job: Job, rules: SamplingParams) -> None:
        self._width = rules.options.beams
        super().__init__(job, rules, self._width)
        # Enough that `width` beams go on even if every beam offers every end token.
        self._candidates = max(2, 1 + len(rules.eos_ids | rules.stop_ids)) * self._width
        self._length_penalty: float = rules.options["length_penalty"]
        self._live = [_Beam(0.0)]
        self._ended: list[_Beam] = []  # the best so far, scored with the length penalty

    def draws(self) -> list[SamplingMetadata]:
        draws = [self._rules.draw(row.tokens, n) for n, row in enumerate(self.sequence.rows)]
        for draw in draws:
            draw.candidates = self._candidates
            draw.renormalises = bool(self._rules.profile.defaults.get("renormalize_logits"))
        return draws

    def advance(self, picks: list[list[SampledToken]], scheduler: Scheduler) -> bool:
        live = []
        for rank, beam in enumerate(self._best_continuations(picks)):
            if not self._ends(beam):
                live.append(beam)
            elif rank < self._width:
                self._ended.append(self._penalised(beam))
        self._ended = _best(self._ended, self._width)
        self._live = live[: self._width]
        if not self._live or self._cannot_improve():
            self._write(self._ended)
            return True
        scheduler.branch(self.sequence, [beam.parent for beam in self._live])
        for row, beam in zip(self.sequence.rows, self._live, strict=True):
            row.tokens.append(beam.picks[-1].token)
        return False

    def cut_short(self) -> None:
        self._write(_best([*self._ended, *map(self._penalised, self._live)], self._width))

    def _best_continuations(self, picks: list[list[SampledToken]]) -> list[_Beam]:
        offers = [(parent, pick) for parent, row in enumerate(picks) for pick in row]
        offers.sort(key=lambda offer: -(self._live[offer[0]].score + offer[1].rank_score))
        beams = [
            _Beam(self._live[parent].score + pick.score, (*self._live[parent].picks, pick), parent)
            for parent, pick in offers[: self._candidates]
        ]
        return _best(beams, self._candidates)

    def _ends(self, beam: _Beam) -> bool:
        rules, token = self._rules, beam.picks[-1].token
        if token in rules.eos_ids or token in rules.stop_ids or len(beam.picks) == rules.max_new:
            return True
        if not rules.asked.stop:
            return False
        lead = rules.start[-1:]
        text = rules.profile.decode(lead + [pick.token for pick in beam.picks])
        new_text = text[len(rules.profile.decode(lead)) :]
        return any(stop in new_text for stop in rules.asked.stop)

    def _penalised(self, beam: _Beam, length: int = 0) -> _Beam:
        length = length or max(1, len(beam.picks))
        return beam._replace(score=beam.score / length**self._length_penalty)

    def _cannot_improve(self) -> bool:
        if len(self._ended) < self._width:
            return False
        early_stopping = self._rules.options["early_stopping"]
        may_use_all = early_stopping == "never" and self._length_penalty > 0
        hope = self._penalised(self._live[0], self._rules.max_new if may_use_all else 0)
        return early_stopping is True or hope.score <= self._ended[-1].score

    def _write(self, beams: list[_Beam]) -> None:
        for number, answer in enumerate(self.job.answers):
            writer = OutputProcessor(answer, self._rules)
            # Forced tokens can leave fewer distinct beams than were asked for.
            for pick in beams[min(number, len(beams) - 1)].picks:
                if not answer.finish_reason:
                    writer.add(pick)
            writer.cut_short()


def _best(beams: list[_Beam], count: int) -> list[_Beam]:
    return sorted(beams, key=lambda beam: -beam.score)[:count]
