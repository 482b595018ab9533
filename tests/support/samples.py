"""Pictures and speech made on the spot, and a comparison for nested results."""

import base64
import io
import random
import shutil
import subprocess

import pytest
from PIL import Image, ImageDraw

from support.needs import require


def picture(seed=0, size=(160, 120), mode="RGB"):
    choose = random.Random(seed).randrange
    image = Image.new("RGB", size, (200, 220, 255))
    for _ in range(6):
        x, y, colour = choose(size[0]), choose(size[1]), (choose(256), choose(256), choose(256))
        ImageDraw.Draw(image).ellipse((x - 30, y - 30, x + 30, y + 30), colour, "black")
    return image.convert(mode)


def file_of(image, **options):
    data = io.BytesIO()
    image.save(data, "JPEG" if image.mode == "CMYK" else "PNG", **options)
    return data.getvalue()


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def speech(text):
    """A WAV file at 22,050 Hz."""
    require(shutil.which("espeak-ng"), "espeak-ng")
    return subprocess.check_output(["espeak-ng", "-s", "140", "--stdout", text])


def close_to(expected, tolerance=1e-4):
    """Equal in every key, label and position, and within the tolerance in every score."""
    expected = expected.tolist() if hasattr(expected, "tolist") else expected
    if isinstance(expected, dict):
        return {key: close_to(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list | tuple):
        return [close_to(value, tolerance) for value in expected]
    return pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected
