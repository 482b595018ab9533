"""The local port's API key, for the server and for Carpool's own clients."""

import os
import re

from carpool.errors import SetupError

VARIABLE = "CARPOOL_API_KEY"


def api_key(given: str | None = None) -> str | None:
    key = (given or os.environ.get(VARIABLE, "")).strip()
    if not re.fullmatch(r"[\w.~+=-]*", key, re.ASCII):  # boto3 would end the key at a slash.
        raise SetupError("an API key may have only letters, digits and _ . ~ + = -")
    return key or None


def key_headers(given: str | None = None) -> dict[str, str]:
    key = api_key(given)
    return {"Authorization": f"Bearer {key}"} if key else {}
