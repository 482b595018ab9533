"""Translates a `serving.properties` that was written for one of DJL's own handlers."""

from collections.abc import Mapping

from carpool_deploy.bundles.properties import ENTRY_POINT

_RENAMED = {
    "option.s3url": "option.model_id",
    "option.max_tokens": "option.max_model_len",
    "option.max_rolling_batch_prefill_tokens": "option.max_batch_tokens",
    "option.batch_size": "batch_size",
    "option.max_batch_delay": "max_batch_delay",
    "max_dynamic_batch_size": "batch_size",
}
_DROPPED = {
    "option.parallel_loading": "ranks always load side by side",
    "option.mpi_mode": "Carpool starts its own ranks",
    "option.use_passive_workers": "Carpool starts its own ranks",
    "option.async_mode": "rolling mode does its job",
    "option.enable_streaming": 'a request asks with "stream": true',
    "option.handler": "the function is handle()",
}
_REPLACED = {
    "engine": ("Python", "Carpool runs DeepSpeed itself when the degree is above 1"),
    "option.entryPoint": (ENTRY_POINT, "that is Carpool's handler"),
}


def translate(old: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The properties as Carpool reads them, and a note on each change."""
    new, notes = dict(old), []
    for key in [key for key in _RENAMED if key in new]:
        value, name = new.pop(key), _RENAMED[key]
        is_unused = new.setdefault(name, value) != value
        notes.append(f"{key} is dropped: {name} is set" if is_unused else f"{key} is now {name}")
    for key in [key for key in _DROPPED if key in new]:
        del new[key]
        notes.append(f"{key} is dropped: {_DROPPED[key]}")
    for key, (value, reason) in _REPLACED.items():
        if new.get(key, value) != value:
            notes.append(f"{key}={new[key]} is now {key}={value}: {reason}")
            new[key] = value
    return new, notes + _settle_mode(new)


def _settle_mode(properties: dict[str, str]) -> list[str]:
    """Chooses between dynamic and rolling mode, and returns a note on any change."""
    size = properties.get("batch_size", "1")
    rolling_batch = properties.get("option.rolling_batch")
    if size.isdecimal() and int(size) > 1 and rolling_batch != "disable":
        properties["option.rolling_batch"] = "disable"
        delay = properties.get("max_batch_delay", "100")
        return [
            f"batch_size={size} and max_batch_delay={delay} are kept, with "
            "option.rolling_batch=disable: this is dynamic mode. Remove both for rolling mode, "
            "in which no request waits for a batch"
        ]
    if rolling_batch not in (None, "disable", "carpool"):
        properties["option.rolling_batch"] = "carpool"
        return [f"option.rolling_batch={rolling_batch} is now option.rolling_batch=carpool"]
    return []
