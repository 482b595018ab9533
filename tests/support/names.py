"""The real models and the prompts that the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"

S = "The capital of France is"


def words(count):
    return "word " * count


SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
NER = "dslim/bert-base-NER"
RESNET = "microsoft/resnet-50"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
