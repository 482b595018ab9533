"""Tiny random models for the one-pass tasks, with their tokenizers and processors."""

import string

import torch
import transformers
from transformers import AutoConfig, BertTokenizer

LIMIT = 64
WIDTH = 32

_LETTERS = list(string.ascii_lowercase)
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word", "query", ":", ".", *_LETTERS]
_WORDS += [f"##{letter}" for letter in _LETTERS]
_LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


def word_pieces(**options):
    vocabulary = {word: number for number, word in enumerate(_WORDS)}
    return BertTokenizer(vocabulary, model_max_length=LIMIT, **options)


def save(folder, class_name, model_type, *preprocessors, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **options)
    getattr(transformers, class_name)(config).save_pretrained(folder)
    for preprocessor in preprocessors:
        preprocessor.save_pretrained(folder)
    return str(folder)


def save_bert(folder, class_name="BertModel", tokenizer=None, **changes):
    options = _LAYERS | {"vocab_size": len(_WORDS), "max_position_embeddings": LIMIT} | changes
    return save(folder, class_name, "bert", tokenizer or word_pieces(), **options)


def save_vit(folder, class_name="ViTForImageClassification"):
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return save(folder, class_name, "vit", processor, image_size=32, patch_size=8, **_LAYERS)


def save_detector(folder):
    processor = transformers.YolosImageProcessor(size={"height": 32, "width": 32})
    options = _LAYERS | {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 4}
    return save(folder, "YolosForObjectDetection", "yolos", processor, **options)
