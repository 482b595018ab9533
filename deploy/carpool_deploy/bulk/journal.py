"""A file that only grows, and the state beside it that says how much of it counts."""

import fcntl
import json
import os
import time
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from carpool.errors import SetupError
from carpool.platform.units import MIB

FORMAT_VERSION = 1

_SAVE_SECONDS = 0.5


class ChangedOutput(Exception):
    """The journal was replaced, removed or edited during the run."""


@dataclass
class State:
    """A run's progress, as it is stored beside the output."""

    job: dict[str, Any]
    """What the answers depend on."""
    rows: int = 0
    failed: int = 0
    size: int = 0
    checksum: int = 0
    replaces: str | None = None
    """The version of a file that --overwrite has given up."""
    is_publishing: bool = False
    published: str | None = None
    """The finished output's version."""
    version: int = FORMAT_VERSION


def read_state(path: Path) -> State | None:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > FORMAT_VERSION:
            raise SetupError(f"{path} has format version {stored['version']}; upgrade Carpool")
        return State(**stored)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"{path} is damaged; pass --overwrite to start again") from None


def save_state(path: Path, state: State) -> None:
    scratch = path.with_name(f"{path.name}.new")
    with scratch.open("w") as file:
        json.dump(asdict(state), file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def lock(path: Path) -> int:
    """Takes a lock, which the kernel releases when the process ends, however it ends."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise SetupError("another carpool run is writing the same output") from None
    return descriptor


def begins_as_saved(path: Path, state: State) -> bool:
    checksum, left = 0, state.size
    with path.open("rb") as file:
        while left and (data := file.read(min(left, MIB))):
            checksum, left = zlib.crc32(data, checksum), left - len(data)
    return not left and checksum == state.checksum


def holds_exactly(path: Path, state: State) -> bool:
    return path.is_file() and path.stat().st_size == state.size and begins_as_saved(path, state)


class Journal:
    """A file of rows. They are on disk before the state counts them, and any others are dropped."""

    def __init__(self, path: Path, state_path: Path, state: State) -> None:
        self.state = state
        self._path = path
        self._state_path = state_path
        save_state(state_path, state)  # This comes first, so that the file never lacks a state.
        self._file = path.open("ab", buffering=0)
        self._file.truncate(state.size)
        self._unsaved: list[bytes] = []
        self._unsaved_rows = 0
        self._unsaved_failures = 0
        self._saved_at = time.monotonic()

    def append(self, data: bytes, rows: int = 1, failed: bool = False) -> None:
        self._unsaved.append(data)
        self._unsaved_rows += rows
        if failed:
            self._unsaved_failures += rows
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if not self._is_in_place():
            raise ChangedOutput
        data, old = b"".join(self._unsaved), self.state
        self._file.truncate(old.size)  # An earlier try may have stopped halfway.
        left = memoryview(data)
        while left:
            left = left[self._file.write(left) :]
        os.fsync(self._file.fileno())
        new = replace(
            old,
            rows=old.rows + self._unsaved_rows,
            failed=old.failed + self._unsaved_failures,
            size=old.size + len(data),
            checksum=zlib.crc32(data, old.checksum),
        )
        save_state(self._state_path, new)
        self.state = new
        self._unsaved = []
        self._unsaved_rows = self._unsaved_failures = 0
        self._saved_at = time.monotonic()

    def close(self) -> None:
        with self._file:
            self.save()

    def _is_in_place(self) -> bool:
        """An editor saves by renaming a copy over the file, and rows would then go to no file."""
        opened = os.fstat(self._file.fileno())
        is_same_file = self._path.exists() and os.path.samestat(opened, self._path.stat())
        return is_same_file and opened.st_size >= self.state.size
