"""OpenAI's `{"prompt": ...}` bodies."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from carpool.errors import BadRequest
from carpool.jobs.job import NO_TOKEN, Answer, Job, Token
from carpool.jobs.parameters import MAX_ALTERNATIVES
from carpool.protocol.dialects.openai import OpenAiBody, OpenAiDialect, ending, read_parameters

DEFAULT_NEW_TOKENS = 16


class CompletionBody(OpenAiBody):
    """The fields of a completion request that are not generation parameters."""

    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)


class CompletionsDialect(OpenAiDialect):
    """The dialect of `/v1/completions`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: dict[str, Any], model_name: str) -> None:
        own, rest = CompletionBody.take(body)
        fields = CompletionBody.parse(own)
        super().__init__(fields, model_name)
        if fields.echo:
            if fields.logprobs is not None:
                raise BadRequest("echo with logprobs is not supported: prompts are not scored")
            rest["return_full_text"] = True
        parameters = read_parameters(rest, fields.response_grammar(), fields.logprobs)
        if fields.prompt == []:
            raise BadRequest("prompt is an empty list; send at least one prompt")
        is_list = isinstance(fields.prompt, list) and not isinstance(fields.prompt[0], int)
        prompts = fields.prompt if is_list else [fields.prompt]
        self.jobs = [Job(prompt, parameters, DEFAULT_NEW_TOKENS) for prompt in prompts]
        self._characters_sent: Counter[tuple[int, int]] = Counter()

    def choice(self, job: Job, answer: Answer) -> dict[str, object]:
        return {
            "text": job.prompt_text + answer.text,
            "logprobs": _logprobs(job, answer.tokens, offset=0),
            **ending(answer),
        }

    def token_chunks(self, job: Job, answer_index: int, position: int) -> list[object]:
        answer = job.answers[answer_index]
        token = answer.tokens[position]
        offset = self._characters_sent[job.index, answer_index]
        self._characters_sent[job.index, answer_index] += len(token.spelling)
        choice: dict[str, object] = {
            "text": ("" if position else job.prompt_text) + token.text,
            "logprobs": _logprobs(job, [token], offset),
            "finish_reason": None,
        }
        if answer.finish_reason and position == len(answer.tokens) - 1:
            choice |= ending(answer)
        return [self.chunk(job, answer_index, choice)]


def _logprobs(job: Job, tokens: Sequence[Token], offset: int) -> dict[str, object] | None:
    if not job.parameters.details:
        return None
    tokens = [token for token in tokens if token.id != NO_TOKEN]
    offsets = [offset]
    for token in tokens:
        offsets.append(offsets[-1] + len(token.spelling))
    return {
        "tokens": [token.spelling for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            {other.spelling: other.logprob for other in token.alternatives} for token in tokens
        ],
        "text_offset": offsets[:-1],
    }
