"""Runs OpenVINO's exporter on a checkpoint once, and keeps the result in Carpool's cache."""

import os
import subprocess
import tempfile
from pathlib import Path

from transformers.utils import cached_file

from carpool.errors import SetupError
from carpool_deploy.bench.peers import environment
from carpool_deploy.terminal import STDERR_DESCRIPTOR, say

_SCRIPT = Path(__file__).with_name("openvino_export.py")


def exported(checkpoint: str) -> Path:
    """A folder with one OpenVINO model for each precision."""
    folder = environment.cache_entry(
        environment.EXPORTER_PACKAGES, _SCRIPT.read_bytes(), _version_of(checkpoint)
    )
    if folder.is_dir():
        return folder
    python = environment.install_exporter()
    say(f"Exporting {checkpoint} for OpenVINO, once, to {folder}")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        whole = Path(scratch, "whole")  # The folder appears only once it is complete.
        command = [str(python), "-I", str(_SCRIPT), checkpoint, str(whole)]
        no_telemetry = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        if subprocess.run(command, stdout=STDERR_DESCRIPTOR, env=no_telemetry).returncode:
            raise SetupError("the model could not be exported for OpenVINO; the reason is above")
        whole.rename(folder)
    return folder


def _version_of(checkpoint: str) -> object:
    """A value that changes whenever the checkpoint does."""
    if not Path(checkpoint).is_dir():
        return cached_file(checkpoint, "config.json")  # This path holds the hub's commit.
    files = sorted(Path(checkpoint).resolve().iterdir())
    return [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
