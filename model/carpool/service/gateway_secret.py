"""What `carpool serve --djl` and the worker behind it agree on."""

import hmac
import os

SOCKET_VARIABLE = "CARPOOL_STATUS_SOCKET"
SECRET_VARIABLE = "CARPOOL_GATEWAY_SECRET"
SECRET_HEADER = "X-Carpool-Gateway"


def bypassed(header: str | None) -> bool:
    """Whether a request came straight to DJL's own port, as any local program or web page can."""
    secret = os.environ.get(SECRET_VARIABLE, "")
    return bool(secret) and not hmac.compare_digest(secret.encode(), (header or "").encode())
