"""Extractive question answering: one row for each window of the context."""

from typing import Any

import torch
from pydantic import Field
from transformers import AutoModelForQuestionAnswering

from carpool.errors import BadRequest
from carpool.jobs.fields import Fields
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextTask, read_text, window_row, windows

_CONTEXT = 1
_SPARE_CANDIDATES = 10  # Several spans of tokens can widen to the same words.


class AnsweringOptions(Fields):
    """The parameters of `question-answering`."""

    top_k: int = Field(1, ge=1, le=100)
    max_answer_len: int = Field(15, ge=1)
    max_seq_len: int = Field(384, ge=8)
    doc_stride: int = Field(128, ge=0)
    handle_impossible_answer: bool = False


class QuestionAnswering(TextTask[AnsweringOptions]):
    """The task that finds the span of a context that answers a question."""

    options_type = AnsweringOptions
    auto_class = AutoModelForQuestionAnswering
    output_names = ("start_logits", "end_logits")

    def encode(self, item: object, options: AnsweringOptions) -> Encoded:
        if not isinstance(item, dict) or item.keys() != {"question", "context"}:
            raise BadRequest('an input must be an object with just "question" and "context"')
        context = read_text(item["context"], "context")
        question = read_text(item["question"], "question")
        encoding = self.tokenize_whole(question, context)
        parts = encoding.sequence_ids()
        if not {0, _CONTEXT} <= set(parts):
            raise BadRequest("the question or the context is empty")
        spans = windows(
            encoding, _CONTEXT, min(self.limit, options.max_seq_len), options.doc_stride
        )

        def finish(outputs: list[Outputs]) -> object:
            scores: dict[tuple[int, int], float] = {}
            no_answer = []
            for span, logits in zip(spans, outputs, strict=True):
                places = [
                    place for place, position in enumerate(span) if parts[position] == _CONTEXT
                ]
                # The first token stands for "no answer", and takes its share of the probability.
                starts, ends = (side[[0, *places]].softmax(dim=0) for side in logits)
                no_answer.append(float(starts[0] * ends[0]))
                for score, first, last in _best_spans(starts[1:], ends[1:], options):
                    chars = _whole_words(encoding, span[places[first]], span[places[last]])
                    scores[chars] = max(score, scores.get(chars, 0))
            if options.handle_impossible_answer:
                scores[0, 0] = min(no_answer)
            ranked = sorted(scores.items(), key=lambda entry: -entry[1])[: options.top_k]
            answers = [
                {"score": score, "start": start, "end": end, "answer": context[start:end]}
                for (start, end), score in ranked
            ]
            return answers if options.top_k > 1 else answers[0]

        return Encoded([window_row(encoding, span) for span in spans], finish)


def _best_spans(
    starts: torch.Tensor, ends: torch.Tensor, options: AnsweringOptions
) -> list[tuple[float, int, int]]:
    scores = torch.outer(starts, ends).triu().tril(min(options.max_answer_len, len(ends)) - 1)
    best = scores.flatten().topk(min(2 * options.top_k + _SPARE_CANDIDATES, scores.numel()))
    pairs = zip(best.values.tolist(), best.indices.tolist(), strict=True)
    return [(score, *divmod(index, len(ends))) for score, index in pairs if score > 0]


def _whole_words(encoding: Any, first: int, last: int) -> tuple[int, int]:
    start, end = (
        encoding.word_to_chars(encoding.token_to_word(token), sequence_index=_CONTEXT)
        for token in (first, last)
    )
    return start.start, end.end
