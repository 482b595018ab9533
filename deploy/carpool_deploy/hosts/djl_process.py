"""Starts `djl-serving` on a private copy of the bundle, and leaves nothing behind."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import javaproperties

import carpool
from carpool import status
from carpool.checkpoints.checkpoint import locate
from carpool.errors import SetupError
from carpool.machine import MIB
from carpool.processes import die_with_parent
from carpool.settings import ENVIRONMENT_PREFIX, NAMES, Settings
from carpool_deploy.bundles import OPTION_PREFIX, PROPERTIES_FILE, Bundle, shipped_files

_COMMAND = "djl-serving"
_DYNAMIC_BATCH_SIZE = 8
_HEADROOM = 128
_MOST_ROLLING = 999  # Java numbers the requests of a call with three digits.
_PATIENCE_SECONDS = 3600
_STOP_SECONDS = 5
_NOT_OPTIONS = ("batch_size", "max_batch_delay")


def jvm_pool_flag(max_rolling_batch_size: int) -> str:
    """Each open request holds a thread of this pool, and /ping needs one too."""
    threads = max_rolling_batch_size + _HEADROOM
    return f"-Djava.util.concurrent.ForkJoinPool.common.parallelism={threads}"


def djl_properties(bundle: Bundle, settings: Settings, mode: str | None) -> dict[str, str]:
    """The bundle's `serving.properties` with the chosen settings and batch mode written in."""
    values = settings.changed()
    if (mode or ("dynamic" if settings.batch_size > 1 else "rolling")) == "dynamic":
        values.setdefault("batch_size", _DYNAMIC_BATCH_SIZE)
        values |= {"rolling_batch": "disable", "max_batch_delay": settings.max_batch_delay}
    else:
        above_capacity = min(_MOST_ROLLING, settings.max_requests + _HEADROOM)
        size = max(settings.max_rolling_batch_size, above_capacity)
        values |= {"rolling_batch": "carpool", "batch_size": 1, "max_rolling_batch_size": size}
    # Left unset, Java would make it the number of GPUs.
    values["tensor_parallel_degree"] = settings.tensor_parallel_degree
    properties = {"minWorkers": "1", "maxWorkers": "1"}
    properties[f"{OPTION_PREFIX}model_loading_timeout"] = str(_PATIENCE_SECONDS)
    properties |= {
        key: text
        for key, text in bundle.properties.items()
        if key.removeprefix(OPTION_PREFIX) not in NAMES
    }
    properties |= {"engine": "Python", f"{OPTION_PREFIX}entryPoint": "model.model"}
    for key, value in values.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        properties[key if key in _NOT_OPTIONS else OPTION_PREFIX + key] = text
    return properties


class DjlProcess:
    def __init__(self, bundle: Bundle, settings: Settings, mode: str | None) -> None:
        command = shutil.which(_COMMAND)
        if not command:
            raise SetupError(
                f"{_COMMAND} is not on PATH; install it (brew install djl-serving, or the .deb or "
                "zip from github.com/deepjavalibrary/djl-serving), or leave out --djl"
            )
        self._command = command
        self._bundle = bundle
        self._settings = settings
        self._properties = djl_properties(bundle, settings, mode)
        self._home: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self.url = ""

    @property
    def mode(self) -> str:
        is_dynamic = self._properties[f"{OPTION_PREFIX}rolling_batch"] == "disable"
        return "dynamic" if is_dynamic else "rolling"

    @property
    def status_socket(self) -> Path:
        assert self._home
        return self._home / "status.sock"

    def start(self) -> None:
        self._home = home = Path(tempfile.mkdtemp(prefix="carpool-"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.url = f"http://127.0.0.1:{probe.getsockname()[1]}"
        self._stage(home / "bundle")
        config = {
            "inference_address": self.url,
            # Management can load code, so it gets a socket that only this user can open.
            "management_address": f"unix:{home / 'management.sock'}",
            "max_request_size": str(self._settings.max_body_mb * MIB),
            "chunked_read_timeout": str(_PATIENCE_SECONDS),
        }
        (home / "config.properties").write_text(javaproperties.dumps(config))
        model = f"model={(home / 'bundle').as_uri()}"
        self._process = subprocess.Popen(
            [self._command, "-f", str(home / "config.properties"), "-m", model],
            cwd=home,
            env=self._environment(home),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_parent(signal.SIGTERM),
        )

    def check_alive(self) -> None:
        if self._process and self._process.poll() is not None:
            code = self._process.returncode
            raise SetupError(f"{_COMMAND} exited with status {code}; its log above has the cause")

    def stop(self) -> None:
        if self._process:
            for sign in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, sign)
                    self._process.wait(_STOP_SECONDS)
        if self._home:
            shutil.rmtree(self._home, ignore_errors=True)

    def _stage(self, folder: Path) -> None:
        """`requirements.txt` stays behind, or DJL would pip-install into the user's environment."""
        (folder / "model").mkdir(parents=True)
        links = {
            "carpool": Path(carpool.__file__).parent,
            "model.py": shipped_files() / "model" / "model.py",
        }
        links |= {path.name: path for path in (self._bundle.folder / "model").glob("*")}
        for name, target in links.items():
            if name not in ("__init__.py", "__pycache__"):
                (folder / "model" / name).symlink_to(target)
        (folder / "model" / "__init__.py").touch()
        location = locate(self._settings.model_id)
        own = {
            "model_id": str(Path(location).resolve()) if Path(location).is_dir() else location,
            "served_model_name": self._settings.model_name,
            "pythonExecutable": sys.executable,
        }
        properties = self._properties | {OPTION_PREFIX + key: own[key] for key in own}
        (folder / PROPERTIES_FILE).write_text(javaproperties.dumps(properties))

    def _environment(self, home: Path) -> dict[str, str]:
        # Settings from the environment are already in the file, below those from --set.
        merged = {ENVIRONMENT_PREFIX + name.upper() for name in NAMES}
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in {*merged, "HF_MODEL_ID"}
        }
        size = int(self._properties.get(f"{OPTION_PREFIX}max_rolling_batch_size", 0))
        flags = [os.environ.get("JAVA_OPTS", ""), jvm_pool_flag(size), f"-Djava.io.tmpdir={home}"]
        return environment | {
            "JAVA_OPTS": " ".join(flags).strip(),
            "MODEL_SERVER_HOME": str(home),
            "DJL_CACHE_DIR": str(home / "cache"),
            # Without these two, DJL calls the EC2 metadata address.
            "DJL_OFFLINE": "true",
            "OPT_OUT_TRACKING": "true",
            # Not one thread, which the launcher would otherwise ask for.
            "NO_OMP_NUM_THREADS": "true",
            status.SOCKET_VARIABLE: str(self.status_socket),
        }
