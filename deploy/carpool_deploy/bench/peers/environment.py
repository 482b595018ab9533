"""Installs the peers in an environment of their own, in Carpool's cache."""

import hashlib
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from carpool.errors import SetupError
from carpool.platform.cache import cache_folder

# Installed without their dependencies, which leaves OpenVINO's telemetry out.
PACKAGES = (
    "ctranslate2==4.9.4",
    "gguf==0.19.0",
    "openvino==2026.4.1",
    "openvino-genai==2026.4.1.0",
    "openvino-tokenizers==2026.4.1.0",
)


def python() -> Path:
    """An interpreter that has the peers, and borrows torch and transformers from this one."""
    name = hashlib.sha256(repr((PACKAGES, sys.version)).encode()).hexdigest()[:12]
    folder = cache_folder() / "peers" / name
    interpreter, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        pip = "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"
        if subprocess.run([interpreter, *pip, *PACKAGES], stdout=sys.stderr).returncode:
            raise SetupError("the peers could not be installed; pip's reason is above")
        installed.touch()
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(filter(None, sys.path)))
    return interpreter


def has_llama_cpp() -> bool:
    if not (found := shutil.which("llama-server")):
        print("To compare with llama.cpp, put llama-server on PATH", file=sys.stderr)
    return bool(found)
