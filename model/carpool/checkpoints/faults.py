"""Turns what libraries raise during a load into one line with the fix."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from carpool.errors import CarpoolError, SetupError

log = logging.getLogger(__name__)


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except CarpoolError:
        raise
    except Exception as error:
        log.debug(what, exc_info=True)
        raise SetupError(f"{what}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if "trust_remote_code" in text:
        return "it comes with its own code; set trust_remote_code=true if you trust it"
    if type(error).__name__ == "SafetensorError":
        return f"a weights file is damaged or cut short ({text}); download it again"
    if "model.safetensors" in text and isinstance(error, OSError):
        return "it has no safetensors weights; set allow_pickle=true if you trust its .bin files"
    if "out of memory" in text or isinstance(error, MemoryError):
        return "it does not fit in memory; raise tensor_parallel_degree, or see carpool plan"
    first_line = text.partition("\n")[0][:300] or type(error).__name__
    if "huggingface.co" in text:
        return f"{first_line} Check model_id, and set HF_TOKEN for a gated model."
    return first_line
