"""Turns what libraries raise while a model loads into one line with the fix."""

from contextlib import AbstractContextManager

from carpool.errors import as_setup_error, first_line


def as_load_error(what: str) -> AbstractContextManager[None]:
    return as_setup_error(what, _cause_and_fix)


def _cause_and_fix(error: Exception) -> str:
    text = str(error).strip()
    if "trust_remote_code" in text:
        return "it comes with its own code; set trust_remote_code=true if you trust it"
    if type(error).__name__ == "SafetensorError":
        return f"a weights file is damaged or cut short ({text}); download it again"
    if "model.safetensors" in text and isinstance(error, OSError):
        return "it has no safetensors weights; set allow_pickle=true if you trust its .bin files"
    if "out of memory" in text or isinstance(error, MemoryError):
        return "it does not fit in memory; raise tensor_parallel_degree, or see carpool plan"
    if "huggingface.co" in text:
        return f"{first_line(error)} Check model_id, and set HF_TOKEN for a gated model."
    return first_line(error)
