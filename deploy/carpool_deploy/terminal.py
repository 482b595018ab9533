"""What the commands print."""

import logging
import os
import sys


def set_up_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for name in ("carpool", "carpool_deploy"):
        logging.getLogger(name).setLevel(level)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def say(message: str) -> None:
    """Progress, kept off standard output so that results can be piped."""
    print(message, file=sys.stderr, flush=True)


def escape_control_chars(text: str) -> str:
    """Model text with its control characters spelled out, so that it cannot drive a terminal."""
    return "".join(
        repr(char)[1:-1]
        if (char < " " or "\x7f" <= char <= "\x9f") and char not in "\n\t"
        else char
        for char in text
    )
