"""Writes a Llama checkpoint in the peers' formats. It runs in their environment."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from ctranslate2.converters import TransformersConverter
from transformers import AutoModelForCausalLM, AutoTokenizer

_GGUF_TYPES = {"f16": gguf.GGMLQuantizationType.F16, "q8_0": gguf.GGMLQuantizationType.Q8_0}


def write_all(checkpoint: str, folder: Path) -> None:
    TransformersConverter(checkpoint).convert(str(folder / "ctranslate2"))
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    for precision in _GGUF_TYPES:
        writer = gguf.GGUFWriter(folder / f"{precision}.gguf", "llama")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision.upper()}"])
        _describe_shape(writer, model.config)
        _describe_tokenizer(writer, tokenizer)
        _add_weights(writer, model, _GGUF_TYPES[precision])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _describe_shape(writer: Any, config: Any) -> None:
    for field, value in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "rope_dimension_count": config.head_dim,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "layer_norm_rms_eps": config.rms_norm_eps,
    }.items():
        getattr(writer, f"add_{field}")(value)


def _describe_tokenizer(writer: Any, tokenizer: Any) -> None:
    """Prompts are sent as ids, so it only has to load."""
    ids, special = range(len(tokenizer)), set(tokenizer.added_tokens_decoder)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds[token in special] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for role in ("bos", "eos", "pad", "unk"):
        getattr(writer, f"add_{role}_token_id")(getattr(tokenizer, f"{role}_token_id") or 0)
    writer.add_add_bos_token(False)


def _add_weights(writer: Any, model: Any, kind: Any) -> None:
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        weight, name = parameter.detach(), names.get_name(key, try_suffixes=[".weight"])
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF rotates neighbouring dimensions, and transformers the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.ndim == 1:
            writer.add_tensor(name, weight.numpy())
        else:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)


if __name__ == "__main__":
    write_all(sys.argv[1], Path(sys.argv[2]))
