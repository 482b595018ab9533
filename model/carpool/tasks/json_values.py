"""Results as values that JSON can hold."""

import base64
import io
from typing import Any

from PIL import Image


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Image.Image):
        png = io.BytesIO()
        value.save(png, "PNG")
        return {"b64": base64.b64encode(png.getvalue()).decode()}
    return value.tolist() if hasattr(value, "tolist") else value
