"""Embeddings, pooled as the model's sentence-transformers files say. Without any: the mean."""

from collections.abc import Callable
from functools import partial

import torch
from pydantic import PositiveInt
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, normalize
from transformers import AutoModel

from carpool.errors import BadRequest, SetupError
from carpool.models.checkpoint import Checkpoint
from carpool.settings import Settings
from carpool.tasks.task import Encoded
from carpool.tasks.tensors import Outputs
from carpool.tasks.text import TextOptions, TextTask, read_text

Stage = Callable[[Tensor], Tensor]


def _weighted_mean(tokens: Tensor) -> Tensor:
    weights = torch.arange(1.0, len(tokens) + 1)
    return weights @ tokens / weights.sum()


# By the newer name, with the older flag's, in the order in which their results are joined.
_POOLINGS: dict[str, tuple[str, Stage]] = {
    "cls": ("cls_token", lambda tokens: tokens[0]),
    "max": ("max_tokens", lambda tokens: tokens.amax(dim=0)),
    "mean": ("mean_tokens", lambda tokens: tokens.mean(dim=0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda t: t.sum(dim=0) / len(t) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda tokens: tokens[-1]),
}


class EmbeddingOptions(TextOptions):
    normalize: bool | None = None
    dimensions: PositiveInt | None = None


class Embedding(TextTask[EmbeddingOptions]):
    options_type = EmbeddingOptions
    auto_class = AutoModel
    output_names = ("last_hidden_state",)

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        own = checkpoint.read_json("sentence_bert_config.json") or {}
        self.limit = settings.max_model_len or min(
            own.get("max_seq_length") or self.limit, self.limit
        )
        self._lower_case = bool(own.get("do_lower_case"))
        prompting = checkpoint.read_json("config_sentence_transformers.json") or {}
        self._prompt: str = prompting.get("prompts", {}).get(
            prompting.get("default_prompt_name"), ""
        )
        self._normalizes = False
        self._stages = [_POOLINGS["mean"][1]]
        for module in checkpoint.read_json("modules.json") or []:
            self._add_module(module["type"].rpartition(".")[2], module["path"])

    def encode(self, item: object, options: EmbeddingOptions) -> Encoded:
        text = self._prompt + read_text(item)
        row = self.whole_row(text.lower() if self._lower_case else text, None, options)

        def finish(outputs: list[Outputs]) -> object:
            vector = outputs[0][0][: row.length]
            for stage in self._stages:
                vector = stage(vector)
            if (options.dimensions or 0) > len(vector):
                raise BadRequest(f"dimensions is above the model's {len(vector)}")
            vector = vector[: options.dimensions]
            normalizes = self._normalizes if options.normalize is None else options.normalize
            return (normalize(vector, dim=0) if normalizes else vector).tolist()

        return Encoded([row], finish)

    def _add_module(self, kind: str, path: str) -> None:
        if kind == "Pooling":
            config = self.checkpoint.read_json(f"{path}/config.json")
            flagged = [
                mode for mode, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
            ]
            modes = config.get("pooling_mode") or flagged
            poolings = [
                _POOLINGS[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)
            ]
            self._stages = [lambda tokens: torch.cat([pooling(tokens) for pooling in poolings])]
        elif kind == "Dense":
            config = self.checkpoint.read_json(f"{path}/config.json")
            weights = load_file(self.checkpoint.file(f"{path}/model.safetensors"))
            weight, bias = weights["linear.weight"].float(), weights.get("linear.bias")
            self._stages.append(
                partial(linear, weight=weight, bias=None if bias is None else bias.float())
            )
            self._stages.append(
                getattr(torch.nn, config["activation_function"].rpartition(".")[2])()
            )
        elif kind == "Normalize":
            self._normalizes = True
        elif kind != "Transformer":
            raise SetupError(
                f"{self.settings.model_id} has a {kind} module, which is not supported"
            )
