"""Random checkpoints of any shape, with a tokenizer of one word for each id."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "initializer_range": 0.02,
}
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
}


def save_random(folder, model_type="llama", dtype=torch.bfloat16, device="cpu", **shape):
    """`device` only makes the numbers, which a GPU does far sooner."""
    torch.manual_seed(0)
    tensors = {}
    for name, size in _describe(folder, model_type, dtype, shape).items():
        values = torch.randn(size, dtype=dtype, device=device)
        is_scale = len(size) == 1 and "bias" not in name
        tensors[name] = (1 + values / 10 if is_scale else values * shape["initializer_range"]).cpu()
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def save_hollow(folder, model_type="llama", **shape):
    """The weights are a hole in the file, so any size takes no time and no disk."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, size in _describe(folder, model_type, torch.bfloat16, shape).items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": list(size), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(folder, "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return str(folder)


def _describe(folder, model_type, dtype, shape):
    """Saves the config and the tokenizer, and returns each weight's size."""
    no_special_tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(model_type, dtype=dtype, **no_special_tokens, **shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    words = WordLevel({f"w{token}": token for token in range(config.vocab_size)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return {name: parameter.shape for name, parameter in model.named_parameters()}
