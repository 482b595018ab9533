"""Reads `serving.properties`, and writes settings in the form that Java acts on."""

from collections.abc import Mapping
from pathlib import Path

import javaproperties

from carpool.errors import BadRequest, SetupError
from carpool.jobs.encoding import decode_text
from carpool.settings import NAMES, Settings

PROPERTIES_FILE = "serving.properties"
OPTION = "option."
ENTRY_POINT = "model.model"
MODES = ("rolling", "dynamic")
UNPREFIXED = ("batch_size", "max_batch_delay")
LONG_TIMEOUT_SECONDS = 3600
MOST_PER_CALL = 999  # Java numbers the requests of a call with three digits.

_DYNAMIC_BATCH_SIZE = 8
_HEADROOM = 128


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Every assignment, with the trailing spaces that Java would keep."""
    data = path.read_bytes()
    try:
        text = decode_text(data)
    except BadRequest:
        text = data.decode("latin-1")  # This is the format's own charset, which Java's tools write.
    try:
        return list(javaproperties.loads(text, object_pairs_hook=list))
    except ValueError as error:
        raise SetupError(f"{path} cannot be read: {error}; write a backslash as \\\\") from None


def to_text(properties: Mapping[str, str]) -> str:
    return javaproperties.dumps(properties, timestamp=False, sort_keys=True)


def key_of(setting: str) -> str:
    return setting if setting in UNPREFIXED else OPTION + setting


def value_of(setting: object) -> str:
    return str(setting).lower() if isinstance(setting, bool) else str(setting)


def djl_properties(own: Mapping[str, str], settings: Settings, mode: str | None) -> dict[str, str]:
    """A bundle's own properties with the chosen settings and batch mode written in."""
    values = settings.changed()
    if (mode or ("dynamic" if settings.batch_size > 1 else "rolling")) == "dynamic":
        values.setdefault("batch_size", _DYNAMIC_BATCH_SIZE)
        values |= {"rolling_batch": "disable", "max_batch_delay": settings.max_batch_delay}
    else:
        above_capacity = min(MOST_PER_CALL, settings.max_requests + _HEADROOM)
        size = max(settings.max_rolling_batch_size, above_capacity)
        values |= {"rolling_batch": "carpool", "batch_size": 1, "max_rolling_batch_size": size}
    # Left unset, Java would make it the number of GPUs.
    values["tensor_parallel_degree"] = settings.tensor_parallel_degree
    properties = {"minWorkers": "1", "maxWorkers": "1"}
    properties[f"{OPTION}model_loading_timeout"] = str(LONG_TIMEOUT_SECONDS)
    properties |= {key: own[key] for key in own if key.removeprefix(OPTION) not in NAMES}
    properties |= {"engine": "Python", f"{OPTION}entryPoint": ENTRY_POINT}
    return properties | {key_of(name): value_of(value) for name, value in values.items()}


def mode_of(properties: Mapping[str, str]) -> str:
    return "dynamic" if properties[f"{OPTION}rolling_batch"] == "disable" else "rolling"


def jvm_pool_flag(properties: Mapping[str, str]) -> str:
    """Each open request holds a thread of this pool, and /ping needs one too."""
    threads = int(properties.get(f"{OPTION}max_rolling_batch_size", 0)) + _HEADROOM
    return f"-Djava.util.concurrent.ForkJoinPool.common.parallelism={threads}"
