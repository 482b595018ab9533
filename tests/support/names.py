"""The real models and the prompts that the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"

S = "The capital of France is"


def words(count):
    return "word " * count
