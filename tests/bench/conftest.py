import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from support.names import SMOL


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama with a real tokenizer."""
    path, tokenizer = tmp_path_factory.mktemp("llama"), AutoTokenizer.from_pretrained(SMOL)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)
