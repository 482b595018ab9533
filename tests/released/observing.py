"""Looks at Carpool from outside. The recorder and the tests both see it through these functions.

What may grow is described by a dict, and what may not by a list; see `losses`.
"""

import base64
import csv
import importlib
import inspect
import json
import math
import os
import re
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet
import requests
from botocore.eventstream import EventStreamBuffer
from prometheus_client.parser import text_string_to_metric_families

from support.servers import CARPOOL, engine_jars, serving, wait_until

# These differ from one call to the next, or are prose, so only their type is kept.
VARYING_TEXT = {"error", "message", "Message", "OriginalMessage", "InferenceId"}
VARYING_NUMBERS = {"created", "queue_ms", "peak_batch_size", "cached_tokens"}
TOLERANCE = 1e-3


def losses(recorded, current, where=""):
    """Lists what `current` has lost or changed. It may have more keys than `recorded`."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        found = [f"{where}/{key} is gone" for key in recorded if key not in current]
        for key in (key for key in recorded if key in current):
            found += losses(recorded[key], current[key], f"{where}/{key}")
        return found
    if isinstance(recorded, list) and isinstance(current, list) and len(recorded) == len(current):
        pairs = enumerate(zip(recorded, current, strict=True))
        return [loss for index, pair in pairs for loss in losses(*pair, f"{where}/{index}")]
    if isinstance(recorded, float) and isinstance(current, float):
        is_same = math.isclose(recorded, current, abs_tol=TOLERANCE)
    else:
        is_same = type(recorded) is type(current) and recorded == current
    return [] if is_same else [f"{where} was {recorded!r} and is {current!r}"]


def steady(value, key=None):
    """Replaces what varies with the name of its type."""
    if isinstance(value, dict):
        return {name: steady(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [steady(item) for item in value]
    if key in VARYING_TEXT and isinstance(value, str):
        return "<text>"
    if key == "id" and isinstance(value, str):
        return re.sub("[-_].*", "<random>", value)
    if key in VARYING_NUMBERS and type(value) in (int, float):
        return "<number>"
    if key == "embedding" and isinstance(value, str):
        return {"base64": list(array("f", base64.b64decode(value)))}
    return value


def outline(value):
    """Keeps the keys of a measurement, and the types of its values."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list):
        return [outline(item) for item in value[:1]]
    return "number" if type(value) in (int, float) else type(value).__name__


def carpool_command(*arguments, cwd=None, status=0):
    command = [*CARPOOL, *map(str, arguments)]
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished.stdout


def commands():
    listing = carpool_command("--help").partition("Commands:")[2]
    names = re.findall(r"^  (\S+)", listing, re.MULTILINE)
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(names, pool.map(_command, names), strict=True))


def _command(name):
    text = carpool_command(name, "--help")
    arguments = re.search(r"\[OPTIONS\](.*)", text)[1].split()
    flags, required = {}, []
    for entry in re.split(r"\n  (?=-)", text.partition("\nOptions:")[2])[1:]:
        words = re.split(r"\s{2,}", entry)[0].replace(",", " ").replace(" / ", " ").split()
        spellings = [word for word in words if word.startswith("-")]
        flag = {"takes a value": spellings != words}
        if default := re.search(r"\[default: ([^;\]]+)", " ".join(entry.split())):
            flag["default"] = default[1]
        flags |= dict.fromkeys(spellings, flag)
        if "required]" in entry:
            required.append(max(spellings, key=len))
    return {
        "arguments": {str(n): {"repeats": "..." in word} for n, word in enumerate(arguments)},
        "required arguments": sum(not word.startswith("[") for word in arguments),
        "flags": flags,
        "required flags": required,
    }


def settings(checkout):
    """Reads the table that `make docs` writes from the code, and that a test keeps in step."""
    page = (checkout / "docs" / "settings.md").read_text()
    return dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", page, re.MULTILINE))


def python_names(exports):
    """Describes each module's names in a new process, as `carpool.djl` needs DJL's own package."""
    jar = next(engine_jars().glob("python-*.jar"))
    paths = [Path(__file__).parents[1], jar, os.environ.get("PYTHONPATH", "")]
    described = subprocess.check_output(
        [sys.executable, "-m", "released.observing", json.dumps(exports)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, paths)))},
    )
    return json.loads(described)


def _module(name, exports):
    module = importlib.import_module(name)
    return {each: _describe(getattr(module, each)) for each in exports if hasattr(module, each)}


def _describe(value):
    if not inspect.isclass(value):
        return _signature(value) if callable(value) else "attribute"
    if issubclass(value, Exception):
        return {"code": value.code, "is a": {base.__name__: True for base in value.__mro__}}
    names = [name for name in dir(value) if not name.startswith("_")]
    names += [name for name in ("__enter__", "__exit__") if hasattr(value, name)]
    # A user gets these two from `load` and `start`, and never makes one.
    if value.__name__ not in ("Model", "Host"):
        names.append("__init__")
    return {name: _describe(getattr(value, name)) for name in names}


def _signature(function):
    found = {"by position": {}, "by name": {}, "takes any number": {}, "required": []}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found["takes any number"][parameter.kind.description] = True
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            found["by position"][position] = parameter.name
        is_required = parameter.default is parameter.empty
        if parameter.kind != parameter.POSITIONAL_ONLY:
            found["by name"][parameter.name] = "" if is_required else repr(parameter.default)
        if is_required:
            found["required"].append(parameter.name)
    return found


def server_for(kind, release):
    if kind == "embedding":
        return serving("embedded", str(release / "classifier"), task="embedding")
    # Speculation would put a varying number of tokens in each chunk of a stream.
    if kind == "generation":
        return serving("embedded", str(release / "generator"), speculation=False)
    key = {"CARPOOL_API_KEY": "released"}
    return serving("embedded", bundle=release / "tuning", env=key, tgi_compat=True)


def reply_to(server, request):
    headers = request.get("headers", {})
    if "text" in request:
        content = {"data": request["text"].encode(), "headers": {"Content-Type": request["type"]}}
    else:
        content = {"json": request.get("json"), "headers": headers}
    reply = requests.request(request["method"], server.url + request["path"], timeout=60, **content)
    content_type = reply.headers["Content-Type"].partition(";")[0]
    names = [name.lower() for name in reply.headers]
    return {
        "status": reply.status_code,
        "type": content_type,
        "headers": {name: True for name in names if name.startswith(("x-amzn", "www-", "allow"))},
        "body": _body(request["path"], content_type, reply.content),
    }


def _body(path, content_type, content):
    if path == "/metrics":
        return _metrics(content.decode())
    if path == "/openapi.json":
        routes = json.loads(content)["paths"]
        return {route: dict.fromkeys(methods, True) for route, methods in routes.items()}
    if path.startswith("/timeline"):
        return outline(json.loads(content))
    if content_type == "text/html":
        return content.lower().startswith(b"<!doctype html>")
    if content_type == "application/json":
        return steady(json.loads(content))
    if content_type == "text/event-stream":
        events = [event.removeprefix(b"data:").strip() for event in content.split(b"\n\n")[:-1]]
        return ["[DONE]" if event == b"[DONE]" else steady(json.loads(event)) for event in events]
    if content_type == "application/vnd.amazon.eventstream":
        events = EventStreamBuffer()
        events.add_data(content)
        content = b"".join(event.payload for event in events)
    lines = [steady(json.loads(line)) for line in content.splitlines()]
    if all("index" in line for line in lines):  # A stream's inputs may take turns in any order.
        lines.sort(key=lambda line: (line["index"], line.get("sequence", 0)))
    return lines


def _metrics(text):
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("carpool_") and not sample.name.endswith("_created")
    }


def djl_metrics(server, request):
    """They reach the log with a call that comes five seconds into the activity."""

    def is_logged():
        reply_to(server, request)
        return "CarpoolInputs." in server.metric_log

    wait_until(is_logged)
    reply_to(server, request)  # By its end the last of the figures has been written.
    return dict(re.findall(r"(Carpool\w+)\.(\w+):", server.metric_log))


def rows_of(path):
    """Numbers keep their spelling. The wording of an error may change."""
    if path.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(path).to_pylist()
    elif path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
    else:
        rows = [json.loads(line, parse_float=str) for line in path.read_bytes().splitlines()]
    return [row | {"error": bool(row.get("error"))} for row in rows]


def tuning_result(folder):
    arguments = ["sample.txt", "--model=../generator", "--param=max_new_tokens=4", "--budget=1"]
    arguments += ["--latency-ms=5000", "--price=1", "--json", "--write"]
    return json.loads(carpool_command("tune", *arguments, cwd=folder))


if __name__ == "__main__":
    wanted = json.loads(sys.argv[1])
    print(json.dumps({name: _module(name, exports) for name, exports in wanted.items()}))
