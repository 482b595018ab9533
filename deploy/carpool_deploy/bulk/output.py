"""Where a run's records go, and whether an earlier run may be continued there."""

import gzip
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from carpool.errors import SetupError
from carpool.platform.cache import cache_folder
from carpool_deploy.bulk import journal
from carpool_deploy.bulk.dataset import Dataset
from carpool_deploy.bulk.journal import Journal, State
from carpool_deploy.bulk.places import Location, s3
from carpool_deploy.bulk.writers import ParquetWriter, writer_for

_AFRESH = "pass --overwrite to start again, or choose another -o"


class Output:
    """A local JSON Lines or CSV file is its own journal. Any other appears once it is whole."""

    def __init__(self, location: str, dataset: Dataset) -> None:
        self.place = place = Location(location)
        self.writer = writer_for(place, dataset)
        local = Path(place.location)
        if place.is_s3:
            local = cache_folder() / "runs" / hashlib.sha256(location.encode()).hexdigest()[:16]
        source = dataset.place.location
        if place.location == source or local.resolve() == Path(source).resolve():
            raise SetupError("the output is the input; choose another -o")
        if local.is_dir():
            raise SetupError(f"{place} is a folder; -o names a file")
        self._is_zipped = location.lower().endswith(".gz")
        self._is_direct = not (
            place.is_s3 or self._is_zipped or isinstance(self.writer, ParquetWriter)
        )
        self._local = local
        self._state_path = self._beside("")
        self._journal_path = local if self._is_direct else self._beside("-rows")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._state_path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = journal.lock(path := self._beside("-lock"))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)

    def earlier_state(self, job: dict[str, Any], overwrite: bool) -> State:
        """The state to go on from, which is a new one if there is nothing to lose."""
        state = None if overwrite else journal.read_state(self._state_path)
        version = self.place.version()
        if not state or not (version or self._journal_path.exists()):
            if version and not overwrite:
                raise SetupError(f"{self.place} exists and is not from this run; {_AFRESH}")
            return State(job, replaces=version)
        if changed := [part for part in job if state.job.get(part) != job[part]]:
            if state.rows or state.published:
                raise SetupError(
                    f"the {changed[0]} changed since {self.place} was begun; {_AFRESH}"
                )
            state.job = job
        if state.published and state.published == version:
            return state
        is_intact = self._journal_path.exists() and not state.published
        is_intact = is_intact and journal.begins_as_saved(self._journal_path, state)
        is_foreign = not self._is_direct and version not in (None, state.replaces)
        if not is_intact or (is_foreign and not state.is_publishing):
            raise SetupError(f"{self.place} was changed by something else; {_AFRESH}")
        return state

    @contextmanager
    def appending(self, state: State) -> Iterator[Journal]:
        with closing(Journal(self._journal_path, self._state_path, state)) as opened:
            if not state.size:
                opened.append(self.writer.header(), rows=0)
            yield opened

    def publish(self, state: State) -> None:
        if not self._is_direct:
            state.is_publishing = True
            journal.save_state(self._state_path, state)
            self._move_into_place(self._converted())
        state.published = self.place.version()
        journal.save_state(self._state_path, state)
        if not self._is_direct:
            self._journal_path.unlink()

    def _beside(self, kind: str) -> Path:
        return self._local.with_name(f"{self._local.name}.carpool{kind}")

    def _converted(self) -> Path:
        whole = self._beside("-whole")
        if isinstance(self.writer, ParquetWriter):
            self.writer.convert(self._journal_path, whole)
            return whole
        opener: Any = gzip.open if self._is_zipped else open
        with self._journal_path.open("rb") as rows, opener(whole, "wb") as file:
            shutil.copyfileobj(rows, file)
        return whole

    def _move_into_place(self, whole: Path) -> None:
        if self.place.is_s3:
            with whole.open("rb") as content:
                s3().upload(content, self.place.bucket, self.place.key)
            whole.unlink()
        else:
            whole.replace(self.place.location)
