"""Reranking with a cross-encoder: one row for each document."""

from transformers import AutoModelForSequenceClassification

from carpool.errors import BadRequest
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextOptions, TextTask, read_text, read_text_or_pair

_MAX_DOCUMENTS = 1000


class RerankingOptions(TextOptions):
    """The parameters of `reranking`."""

    raw_scores: bool = False


class Reranking(TextTask[RerankingOptions]):
    """The task that scores documents against a query."""

    options_type = RerankingOptions
    auto_class = AutoModelForSequenceClassification
    reads_first_token_only = True

    def encode(self, item: object, options: RerankingOptions) -> Encoded:
        def scores(outputs: list[Outputs]) -> list[float]:
            is_raw = options.raw_scores or self._is_raw_by_default()
            return [float(logits[-1] if is_raw else logits[-1].sigmoid()) for (logits,) in outputs]

        def ranking(outputs: list[Outputs]) -> object:
            ranked = sorted(enumerate(scores(outputs)), key=lambda entry: -entry[1])
            return [{"index": index, "score": score} for index, score in ranked]

        match item:
            case {"query": query, "texts": [*texts], **others} | {
                "query": query,
                "documents": [*texts],
                **others,
            } if not others and 0 < len(texts) <= _MAX_DOCUMENTS:
                shared = self.tokenize(read_text(query, "query"))
                pairs = [[shared, self.tokenize(read_text(text, "a document"))] for text in texts]
                return Encoded([self.row(pair, options) for pair in pairs], ranking)
            case [_, _] | {"text": _, "text_pair": _}:
                query, document = read_text_or_pair(item)
                row = self.row([self.tokenize(query), self.tokenize(document or "")], options)
                return Encoded([row], lambda outputs: {"score": scores(outputs)[0]})
        raise BadRequest(
            f'an input must be a pair, or just a "query" and 1 to {_MAX_DOCUMENTS} "texts"'
        )

    def _is_raw_by_default(self) -> bool:
        """sentence-transformers applies a sigmoid unless the model's config says otherwise."""
        stated = (getattr(self.config, "sentence_transformers", None) or {}).get("activation_fn")
        older = getattr(self.config, "sbert_ce_default_activation_function", "")
        return str(stated or older).endswith("Identity")
