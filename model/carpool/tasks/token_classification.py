"""Token classification. A long text is read in overlapping windows, so nothing is cut."""

from types import SimpleNamespace
from typing import Any, Literal

import torch
from pydantic import Field
from transformers import AutoModelForTokenClassification
from transformers.pipelines.token_classification import (
    AggregationStrategy,
    TokenClassificationPipeline,
)

from carpool.jobs.fields import Fields
from carpool.tasks.json_values import plain
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextTask, read_text, window_row, windows


class EntityOptions(Fields):
    """The parameters of `token-classification`."""

    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "none"
    ignore_labels: list[str] = Field(["O"])
    stride: int = Field(128, ge=0)


class TokenClassification(TextTask[EntityOptions]):
    """The task that labels each token of a text, and groups tokens into entities."""

    options_type = EntityOptions
    auto_class = AutoModelForTokenClassification

    def encode(self, item: object, options: EntityOptions) -> Encoded:
        text = read_text(item)
        encoding = self.tokenize_whole(
            text, return_offsets_mapping=True, return_special_tokens_mask=True
        )
        spans = windows(encoding, 0, self.limit, options.stride)

        def finish(outputs: list[Outputs]) -> object:
            whole = {
                "logits": _stitch(spans, outputs)[None],
                "sentence": text,
                "input_ids": [encoding["input_ids"]],
                "offset_mapping": [encoding["offset_mapping"]],
                "special_tokens_mask": torch.tensor([encoding["special_tokens_mask"]]),
            }
            strategy = AggregationStrategy(options.aggregation_strategy)
            return plain(self._aggregator().postprocess([whole], strategy, options.ignore_labels))

        return Encoded([window_row(encoding, span) for span in spans], finish)

    def _aggregator(self) -> Any:
        """transformers' own aggregation, which needs a tokenizer and labels but no weights."""
        pipeline: Any = object.__new__(TokenClassificationPipeline)
        pipeline.tokenizer, pipeline.model = self.tokenizer, SimpleNamespace(config=self.config)
        return pipeline


def _stitch(spans: list[list[int]], outputs: list[Outputs]) -> torch.Tensor:
    """Each token's logits come from the window in which it had the most on both sides."""
    best: dict[int, tuple[int, torch.Tensor]] = {}
    for span, (logits,) in zip(spans, outputs, strict=True):
        for place, position in enumerate(span):
            margin = min(place, len(span) - 1 - place)
            if position not in best or margin > best[position][0]:
                best[position] = margin, logits[place]
    return torch.stack([best[position][1] for position in sorted(best)])
