"""The names of SageMaker endpoints, and of what stands behind them."""

import re

from carpool.errors import SetupError, quote

_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(f"a name is up to 63 letters, digits and inner hyphens, not {quote(name)}")


def name_prefix(name: str) -> str:
    """Models and configs cannot be changed, so their names end in a hash of what they hold."""
    return f"{name[:50].rstrip('-')}-"
