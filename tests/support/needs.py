import os

import pytest


def require(is_present, what):
    """On a laptop a missing component skips its tests. In CI it fails them."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
