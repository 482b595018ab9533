"""Finds a model's files and loads them, with faults reported in one line."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carpool.errors import CarpoolError, SetupError
from carpool.settings import Settings

log = logging.getLogger(__name__)


def locate(model_id: str) -> str:
    """What `from_pretrained` should be given: a hub id, or a folder on this machine."""
    if model_id.startswith("s3://"):
        with explained(f"cannot download {model_id}"):
            return str(_sync_from_s3(model_id))
    folder = Path(model_id).expanduser()
    if folder.is_dir():
        if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            raise SetupError(f"{model_id} has no config.json; name a folder of save_pretrained's")
        return str(folder)
    if model_id.startswith((".", "/", "~")):
        raise SetupError(f"there is no folder {model_id}; check model_id")
    return model_id


def hub_options(settings: Settings) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


def read_json(location: str, name: str, settings: Settings) -> Any:
    """One of the model's JSON files, or `None` if it has no such file."""
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(location, name, revision=settings.revision)
    except OSError:
        return None
    return json.loads(Path(path).read_bytes()) if path else None


def load_pretrained(auto_class: Any, location: str, settings: Settings, **options: Any) -> Any:
    with explained(f"cannot load {settings.model_id}"):
        model, report = auto_class.from_pretrained(
            location,
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
            **hub_options(settings),
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        # transformers fills these in at random, and the model would answer with noise.
        raise SetupError(
            f"{settings.model_id} lacks {len(missing)} weights of a {type(model).__name__}, "
            f"such as {missing[0]}; it is damaged or was trained for another task"
        )
    return model.eval().requires_grad_(False)


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except CarpoolError:
        raise
    except Exception as error:
        log.debug(what, exc_info=True)
        raise SetupError(f"{what}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if "trust_remote_code" in text:
        return "it comes with its own code; set trust_remote_code=true if you trust it"
    if type(error).__name__ == "SafetensorError":
        return f"a weights file is damaged or cut short ({text}); download it again"
    if "model.safetensors" in text and isinstance(error, OSError):
        return "it has no safetensors weights; set allow_pickle=true if you trust its .bin files"
    first_line = text.partition("\n")[0][:300] or type(error).__name__
    if "huggingface.co" in text:
        return f"{first_line} Check model_id, and set HF_TOKEN for a gated model."
    return first_line


def _sync_from_s3(url: str) -> Path:
    import boto3

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    prefix = prefix.rstrip("/") + "/" if prefix else ""
    s3 = boto3.client("s3")
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    etags = {
        item["Key"].removeprefix(prefix): item["ETag"]
        for page in pages
        for item in page.get("Contents", [])
        if not item["Key"].endswith("/")
    }
    if not etags:
        raise SetupError(f"there are no files under {url}; name the prefix that holds config.json")
    # Named by its contents, so that changed weights are never mixed with old ones.
    version = hashlib.sha256(json.dumps([url, etags], sort_keys=True).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = (cache / "carpool" / "s3" / version).resolve()
    for name in etags:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder):
            raise SetupError(f"{url} has a key that points outside it: {name}")
        if not path.exists():  # boto3 renames a file into place only once it is whole.
            log.info("Downloading %s", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            s3.download_file(bucket, prefix + name, str(path))
    return folder
