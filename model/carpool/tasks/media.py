"""Images and audio from a request's own bytes. A URL or a path is never followed."""

import io
import re
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from carpool.errors import BadRequest, TooBig, quote
from carpool.jobs.encoding import as_bytes
from carpool.settings import Settings

# Other formats have large or external decoders, such as Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# Resizing goes by the short side, which would blow a thin strip up.
_MAX_ASPECT_RATIO = 100
_MAX_SAMPLES_PER_SECOND = 2 * 96_000
# Media counts against the token budget too. On a CPU, ResNet-50 is quickest with about 8 pictures
# to a pass, and with 32 is slower than with one: its activations no longer fit the caches.
_PIXEL_VALUES_PER_TOKEN = 224 * 224 * 3 // 128
_OTHER_VALUES_PER_TOKEN = 4 * _PIXEL_VALUES_PER_TOKEN


def tokens_for(values: int, is_picture: bool) -> int:
    return max(1, values // (_PIXEL_VALUES_PER_TOKEN if is_picture else _OTHER_VALUES_PER_TOKEN))


def read_image(item: object, settings: Settings) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = item if isinstance(item, Image.Image) else _open_image(item)
        # So far only the header has been read.
        width, height = image.size
        if width * height > settings.max_image_pixels:
            raise Image.DecompressionBombError
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise BadRequest(f"one side of the image is over {_MAX_ASPECT_RATIO} times the other")
        return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        limit = settings.max_image_pixels
        raise TooBig(f"the image has over {limit} pixels (max_image_pixels)") from None
    except UnidentifiedImageError:
        raise BadRequest(f"the image is none of {', '.join(_IMAGE_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRequest(f"the image is damaged: {str(error)[:100]}") from None


def read_audio(item: object, rate: int, settings: Settings) -> np.ndarray[Any, Any]:
    """One channel at `rate`. An array, from Python, is taken to be that already."""
    if isinstance(item, np.ndarray):
        samples, own_rate = item.reshape(len(item), -1).astype(np.float32), rate
    else:
        samples, own_rate = _decode_audio(_content(item, "audio"), settings.max_audio_seconds)
    if not len(samples) or not np.isfinite(samples).all():
        raise BadRequest("the audio is empty or has samples that are not numbers")
    mono: np.ndarray[Any, Any] = samples.mean(axis=1)
    if own_rate != rate:
        import soxr

        mono = soxr.resample(mono, own_rate, rate)
    return mono


def _decode_audio(data: bytes, max_seconds: float) -> tuple[np.ndarray[Any, Any], int]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as audio:
            # The header may lie, so the read itself is bounded.
            most = int(
                max_seconds * min(audio.samplerate, _MAX_SAMPLES_PER_SECOND // audio.channels)
            )
            if audio.frames > most:
                raise TooBig(f"the audio is over {max_seconds:g} s (max_audio_seconds)")
            return audio.read(most, "float32", always_2d=True), audio.samplerate
    except soundfile.SoundFileError:
        raise BadRequest("the audio is damaged, or is none of WAV, FLAC, OGG, MP3") from None


def _open_image(item: object) -> Image.Image:
    return Image.open(io.BytesIO(_content(item, "image")), formats=_IMAGE_FORMATS)


def _content(item: object, kind: str) -> bytes:
    if isinstance(item, str):
        encoded = re.sub(r"^data:[^,]{0,100};base64,", "", item)
        if not re.search(r"[.:\\~]", encoded):
            item = {"b64": encoded}
    if (data := as_bytes(item)) is None:
        raise BadRequest(
            f'send the {kind} itself, as {{"b64": ...}} or as a raw body, not {quote(item)}; '
            "URLs and paths are not opened"
        )
    return data
