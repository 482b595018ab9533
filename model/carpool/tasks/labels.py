"""From a classifier's logits to its labels, as transformers' pipelines give them."""

from typing import Any, Literal

from torch import Tensor

Activation = Literal["softmax", "sigmoid", "none"]


def default_activation(config: Any) -> Activation:
    if config.problem_type == "regression":
        return "none"
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_independent else "softmax"


def ranked_labels(
    logits: Tensor, config: Any, activation: Activation | None, top_k: int | None
) -> list[dict[str, object]]:
    activation = activation or default_activation(config)
    if activation != "none":
        logits = logits.softmax(dim=-1) if activation == "softmax" else logits.sigmoid()
    ranked = sorted(enumerate(logits.tolist()), key=lambda entry: -entry[1])
    return [{"label": config.id2label[label], "score": score} for label, score in ranked[:top_k]]
