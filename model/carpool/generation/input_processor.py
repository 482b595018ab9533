"""Checks one input against the model, and sets up the decodings that will answer it."""

import secrets

from carpool.generation import prompts
from carpool.generation.beams import BeamSearch
from carpool.generation.decoding import Decoding, SingleRow
from carpool.generation.grammars import ConstraintCompiler
from carpool.generation.lengths import Limit, fit
from carpool.generation.profile import ModelProfile
from carpool.generation.sampling_params import MergedParameters, SamplingParams
from carpool.jobs.chat import Chat
from carpool.jobs.job import Answer, Job
from carpool.scheduler.base import Scheduler
from carpool.settings import Settings

_SEED_BITS = 53  # A JavaScript client can send back no more.


class InputProcessor:
    def __init__(self, profile: ModelProfile, scheduler: Scheduler, settings: Settings) -> None:
        self._profile = profile
        self._scheduler = scheduler
        self._settings = settings
        self._constraints = ConstraintCompiler(profile)

    def prepare(self, job: Job) -> list[Decoding]:
        asked, profile = job.parameters, self._profile
        options = MergedParameters(asked, profile, is_chat=isinstance(job.prompt, Chat))
        may_truncate = self._settings.truncate if asked.truncate is None else bool(asked.truncate)
        whole = prompts.encode(job.prompt, profile, may_truncate)
        default_new = (
            self._settings.default_max_new_tokens
            or profile.usual_new_tokens
            or job.default_new_tokens
        )
        fitted = fit(whole, asked, default_new, self.limit(options.beams), may_truncate, profile)
        seed = secrets.randbits(_SEED_BITS) if asked.seed is None else asked.seed
        rules = SamplingParams(options, fitted, seed)
        constraint = self._constraints.compile(asked.grammar) if asked.grammar else None

        job.prompt_tokens = len(fitted.prompt)
        job.seed = seed if rules.sampling else asked.seed
        job.answers = [Answer() for _ in range(rules.returns)]
        if asked.return_full_text and not profile.is_encoder_decoder:
            job.prompt_text = job.prompt if isinstance(job.prompt, str) else profile.decode(whole)
        if options.beams > 1:
            return [BeamSearch(job, rules)]
        return [
            SingleRow(job, rules, number, constraint.copy() if constraint else None)
            for number in range(rules.returns)
        ]

    def limit(self, beams: int = 1) -> Limit:
        """The model's context, or less if that much would not fit in memory."""
        caches = 2 if self._profile.is_encoder_decoder else 1
        in_memory = self._scheduler.capacity(beams) // caches
        if in_memory < self._profile.max_length:
            return Limit(in_memory, "kv_cache_mb" + (f", shared by {beams} beams" * (beams > 1)))
        return Limit(self._profile.max_length, "max_model_len")
