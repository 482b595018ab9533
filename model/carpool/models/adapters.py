"""LoRA adapters: what one changes in its base model's config, and merging it in."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carpool.errors import SetupError

WeightShapes = Mapping[str, tuple[int, ...]]

_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save)\b")
_VOCABULARY_WEIGHT = re.compile(
    r"(^|\.)(embed_tokens|word_embeddings|tok_embeddings|wte|embed_in|shared|lm_head)\.weight$"
)
# Each head's last layer, and how many of its rows are not labels: a detector has "no object".
_HEAD_WEIGHTS = {
    "classifier.weight": 0,
    "classifier.out_proj.weight": 0,
    "classification_head.out_proj.weight": 0,
    "score.weight": 0,
    "class_labels_classifier.weight": 1,
}
_ARCHITECTURE_SUFFIXES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


def weight_shapes(path: Path) -> WeightShapes:
    """The shapes in an adapter's weights file, by the names that they have in a plain model."""
    if path.suffix == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "numpy") as file:
            names = file.keys()
            shapes = {name: file.get_slice(name).get_shape() for name in names}
    else:
        import torch

        tensors = torch.load(path, map_location="meta", weights_only=True)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return {_PEFT_WRAPPERS.sub("", name): tuple(shape) for name, shape in shapes.items()}


def adapt_config(
    config: Any, lora: dict[str, Any], saved_config: dict[str, Any], shapes: WeightShapes
) -> None:
    """Gives the base's config the architecture, labels and vocabulary that the adapter has."""
    if architecture := _architecture(config, lora):
        config.architectures = [architecture]
    if labels := saved_config.get("id2label"):
        config.id2label = {int(number): label for number, label in labels.items()}
        config.label2id = {label: number for number, label in config.id2label.items()}
    if problem_type := saved_config.get("problem_type"):
        config.problem_type = problem_type
    for name, shape in shapes.items():
        if name in _HEAD_WEIGHTS:
            config.num_labels = shape[0] - _HEAD_WEIGHTS[name]
        elif _VOCABULARY_WEIGHT.search(name):
            set_vocab_size(config, shape[0])


def set_vocab_size(config: Any, size: int) -> None:
    # The text config is a part of a multimodal config, but a copy of an encoder-decoder's.
    owner = config if hasattr(config, "vocab_size") else config.get_text_config(decoder=True)
    owner.vocab_size = size


def _architecture(config: Any, lora: dict[str, Any]) -> str | None:
    """The class that the adapter was trained in, where it may differ from the base's."""
    if recorded := (lora.get("auto_mapping") or {}).get("base_model_class"):
        return str(recorded)
    suffix = _ARCHITECTURE_SUFFIXES.get(lora.get("task_type") or "")
    if suffix == "ForSequenceClassification" and not hasattr(config, "vocab_size"):
        suffix = "ForImageClassification" if hasattr(config, "num_channels") else None
    return type(config).__name__.removesuffix("Config") + suffix if suffix else None


def merge(model: Any, location: str, revision: str | None, is_quantised: bool) -> Any:
    """A plain model that computes what peft computes with the adapter loaded."""
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(model, location, revision=revision)
    # Only load_adapter reports the weights that the file lacks, which peft leaves as they start.
    report = adapted.load_adapter(location, adapted.active_adapter, revision=revision)
    if missing := report.missing_keys:
        raise SetupError(
            f"the adapter lacks {len(missing)} weights for a {type(model).__name__}, such as "
            f"{missing[0]}; it is damaged or was trained for another task"
        )
    if is_quantised:  # Merging would round the adapted weights to the base's few bits.
        return adapted.get_base_model()
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    _untie_adapted_weights(model)
    merged = adapted.merge_and_unload()
    if was_tied:
        # A saved copy must not be tied again. T5's relatives also scale their logits by this flag.
        merged.config.tie_word_embeddings = merged.config.is_encoder_decoder or _is_tied(merged)
    return merged


def _untie_adapted_weights(model: Any) -> None:
    """Copies each adapted weight that another layer shares, so that only one layer changes."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from torch import nn

    users = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            weight = getattr(layer, "weight", None)
            if weight is not None and users[id(weight)] > 1:
                layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)


def _is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is None or head.weight is model.get_input_embeddings().weight
