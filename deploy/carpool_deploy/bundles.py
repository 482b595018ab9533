"""Reads a bundle: the folder with `serving.properties` that DJL calls a model directory."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import javaproperties

from carpool.errors import SetupError
from carpool.settings import Settings, resolve

PROPERTIES_FILE = "serving.properties"
OPTION_PREFIX = "option."


def shipped_files() -> Path:
    """Where Carpool's own `serving.properties` and `model/model.py` are."""
    in_wheel = Path(__file__).with_name("shipped")
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    properties: dict[str, str]

    @classmethod
    def open(cls, folder: Path | None = None) -> "Bundle":
        """With no folder: the current one if it is a bundle, else Carpool's own."""
        if folder is None:
            folder = Path.cwd() if Path(PROPERTIES_FILE).is_file() else shipped_files()
        if not (folder / PROPERTIES_FILE).is_file():
            raise SetupError(f"{folder} has no {PROPERTIES_FILE}; to name a model, use --model")
        return cls(folder.resolve(), _read_properties(folder / PROPERTIES_FILE))

    def settings(self, overrides: Mapping[str, object]) -> Settings:
        values = {key.removeprefix(OPTION_PREFIX): text for key, text in self.properties.items()}
        # DJL runs in the bundle, so that is where a relative model_id starts.
        weights = self.folder / values.get("model_id", "")
        if (weights / "config.json").is_file() or (weights.is_dir() and "model_id" in values):
            values["model_id"] = str(weights)
        return resolve(overrides, values)


def _read_properties(path: Path) -> dict[str, str]:
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # Java's own reading
    try:
        return {key: value.strip() for key, value in javaproperties.loads(text).items()}
    except ValueError as error:
        raise SetupError(f"{path} cannot be read: {error}; write a backslash as \\\\") from None
