"""`carpool compile`: writes a folder of fixed-shape programs that can be served as a model."""

import json
import logging
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.jit._serialization import save as save_torchscript

from carpool.errors import SetupError, unknown
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.models.checkpoint import Checkpoint
from carpool.models.load_errors import as_load_error
from carpool.platform.devices import choose_device
from carpool.scheduler.shapes import parse_shapes
from carpool.settings import Settings
from carpool.tasks.executors import compiled
from carpool.tasks.executors.module import TaskModule
from carpool.tasks.registry import load_task, task_name
from carpool.tasks.tensors import TensorTask

log = logging.getLogger(__name__)

_POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def write_folder(settings: Settings, output: Path, kind: str) -> None:
    if kind not in compiled.SUFFIXES:
        raise SetupError(f"{unknown('format', kind, compiled.SUFFIXES)} (export or torchscript)")
    if not settings.shapes:
        raise SetupError("say which shapes to compile, as in --set shapes=1,4,8x32,128")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{output} is not an empty folder; choose another -o")
    shapes = parse_shapes(settings.shapes)
    checkpoint = Checkpoint.find(settings)
    settings = replace(settings, task=task_name(checkpoint, settings))
    task = None if settings.task in GENERATED_TEXT_KEYS else load_task(checkpoint, settings)
    if not isinstance(task, TensorTask):
        raise SetupError(f"a {settings.task} model cannot be compiled to fixed shapes")
    task.limit_length(max(shape.length for shape in shapes))
    module = TaskModule(task, choose_device(settings))

    with as_load_error(f"cannot write {output}"):
        output.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears only once it is whole.
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            folder = Path(scratch) / "model"
            _write_description(task, folder)
            for shape in shapes:
                log.info("Compiling %s", shape)
                program = compiled.compile_shape(task, module, shape, kind)
                save: Any = torch.export.save if kind == "export" else save_torchscript
                save(program, str(folder / f"{shape}{compiled.SUFFIXES[kind]}"))
            folder.replace(output)


def _write_description(task: TensorTask[Any], folder: Path) -> None:
    """Writes what the folder needs beside its programs: config, tokenizer and pooling stages."""
    task.config.save_pretrained(folder)
    for part in ("tokenizer", "processor"):
        if hasattr(task, part):
            getattr(task, part).save_pretrained(folder)
    saved = task.checkpoint.source_of("modules.json")
    stages = [module["path"] for module in saved.read_json("modules.json") or []]
    stage_files = [f"{path}/{name}" for path in stages if path for name in _MODULE_FILES]
    for name in (*_POOLING_FILES, *stage_files):
        if (source := saved.find_file(name)) and ".." not in Path(name).parts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)
    manifest = {"version": compiled.FORMAT_VERSION, "task": task.settings.task}
    (folder / compiled.MANIFEST).write_text(json.dumps(manifest, indent=2))
