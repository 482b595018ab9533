"""The likeliest tokens in place of a mask."""

from pydantic import Field
from torch import Tensor
from transformers import AutoModelForMaskedLM

from carpool.errors import BadRequest
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextOptions, TextTask, read_text

_MAX_CANDIDATES = 1000  # Each comes with the whole text, decoded again.


class FillMaskOptions(TextOptions):
    """The parameters of `fill-mask`."""

    top_k: int = Field(5, ge=1, le=100)


class FillMask(TextTask[FillMaskOptions]):
    """The task that ranks the tokens that could stand in place of each mask."""

    options_type = FillMaskOptions
    auto_class = AutoModelForMaskedLM

    def encode(self, item: object, options: FillMaskOptions) -> Encoded:
        tokenizer = self.tokenizer
        row = self.row([self.tokenize(read_text(item))], options)
        ids: list[int] = row.features[0]
        masks = [position for position, token in enumerate(ids) if token == tokenizer.mask_token_id]
        if not masks:
            raise BadRequest(f"the input has no {tokenizer.mask_token}")
        if len(masks) * options.top_k > _MAX_CANDIDATES:
            raise BadRequest(
                f"{len(masks)} masks times top_k ({options.top_k}) is over {_MAX_CANDIDATES}"
            )

        def candidates(logits: Tensor, position: int) -> list[dict[str, object]]:
            scores, tokens = (
                logits[position].softmax(dim=-1).topk(min(options.top_k, logits.shape[1]))
            )
            return [
                {
                    "score": score,
                    "token": token,
                    "token_str": tokenizer.decode([token]),
                    "sequence": tokenizer.decode(
                        [*ids[:position], token, *ids[position + 1 :]],
                        skip_special_tokens=len(masks) == 1,
                    ),
                }
                for score, token in zip(scores.tolist(), tokens.tolist(), strict=True)
            ]

        def finish(outputs: list[Outputs]) -> object:
            results = [candidates(outputs[0][0], position) for position in masks]
            return results if len(masks) > 1 else results[0]

        return Encoded([row], finish)
