"""Each input format as a stream of records."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from carpool.errors import BadRequest, CarpoolError, SetupError, first_line, unknown
from carpool.jobs.encoding import charset_of, check_charset
from carpool.platform.units import MIB
from carpool.protocol.records import Line, LineSplitter
from carpool_deploy.bulk.csv_table import CsvTable, Expectations, Heading
from carpool_deploy.bulk.json_items import json_items
from carpool_deploy.bulk.locations import Entry, Location
from carpool_deploy.bulk.values import DECODER

INPUTS = "inputs"
FILE = "file"
UNREADABLE = "unreadable"
FOLDER = "folder"
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
}
MAX_RECORD_SIZE = 64 * MIB

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
_AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".mp3"}
_READ_SIZE = 256 * 1024
_PARQUET_ROWS = 64
_MAX_DEPTH = 500  # A deeper record might exhaust Python's stack when it is written out again.
_TOO_DEEP = f"the record is nested more than {_MAX_DEPTH} levels deep"


class Record(NamedTuple):
    """One row of the input, as it was read."""

    line: int
    """Where it starts in a text file. Otherwise, its number."""
    columns: dict[str, Any]
    error: CarpoolError | None = None


@dataclass(frozen=True)
class Source:
    """An input and its format. Each call of `records` reads it from the start."""

    location: Location
    format: str
    encoding: str | None
    expected: Expectations

    @property
    def is_json(self) -> bool:
        return self.format in ("json", "jsonl")

    def records(self) -> Iterator[Record]:
        if self.format == FOLDER:
            for number, entry in enumerate(filter(is_media, self.location.entries()), 1):
                yield Record(number, {FILE: entry.name})
            return
        readers = {
            "text": self._text,
            "jsonl": self._jsonl,
            "json": self._json,
            "csv": self._csv,
            "parquet": self._parquet,
        }
        with self.location.open() as file:
            yield from readers[self.format](file)

    def heading(self) -> Heading:
        if self.format != "csv":
            return Heading()
        with self.location.open() as file:
            return self._table(file).heading

    def _lines(self, file: IO[bytes]) -> Iterator[Line]:
        hint = "name the file's with --encoding, as in cp1252"
        splitter = LineSplitter(self.encoding, MAX_RECORD_SIZE, hint)
        while data := file.read(_READ_SIZE):
            yield from splitter.feed(data)
        yield from splitter.feed(b"")

    def _text(self, file: IO[bytes]) -> Iterator[Record]:
        for line in self._lines(file):
            if not line.is_blank:
                yield Record(line.number, {INPUTS: line.text}, line.error)

    def _jsonl(self, file: IO[bytes]) -> Iterator[Record]:
        for line in self._lines(file):
            if line.is_blank:
                continue
            try:
                record = _json_record(line.number, DECODER.decode(line.text), line.text)
            except RecursionError:
                record = _unreadable(line.number, line.text, _TOO_DEEP)
            except ValueError as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
                record = _unreadable(line.number, line.text, f"the line is not valid JSON: {cause}")
            yield record._replace(error=line.error) if line.error else record

    def _json(self, file: IO[bytes]) -> Iterator[Record]:
        check_charset(self.encoding or "utf-8")
        charset = charset_of(file.read(_READ_SIZE), self.encoding)
        file.seek(0)
        text = io.TextIOWrapper(file, charset, newline="")
        try:
            for item in json_items(iter(partial(text.read, _READ_SIZE), ""), MAX_RECORD_SIZE):
                yield _json_record(item.line, item.value, item.text)
        except UnicodeError:
            raise SetupError(f"{self.location} is not valid {charset}; pass --encoding") from None
        except ValueError as error:
            raise SetupError(f"{self.location} is not valid JSON: {error}") from None

    def _table(self, file: IO[bytes]) -> CsvTable:
        return CsvTable(self._lines(file), self.expected, MAX_RECORD_SIZE)

    def _csv(self, file: IO[bytes]) -> Iterator[Record]:
        for line_number, cells, error in self._table(file).rows():
            yield Record(line_number, cells, error)

    def _parquet(self, file: IO[bytes]) -> Iterator[Record]:
        pyarrow = import_pyarrow()
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield Record(number, row)
        except pyarrow.ArrowException as error:
            raise SetupError(f"{self.location} cannot be read as Parquet: {error}") from None


def format_of(location: Location, is_file: bool, stated: str | None) -> str:
    if not is_file:
        if next(location.entries(), None):
            return FOLDER
        raise SetupError(f"there is no file {location}, and no folder with files in it")
    if stated and stated not in FORMATS.values():
        raise SetupError(
            f"{unknown('format', stated, FORMATS.values())} (jsonl, json, csv, parquet, text)"
        )
    if location.suffix in (".xlsx", ".xls", ".ods") and not stated:
        raise SetupError(f"{location} is a workbook; save the sheet as CSV")
    if not (found := stated or FORMATS.get(location.suffix)):
        raise SetupError(f"cannot tell the format of {location} from its name; pass --format")
    return found


def is_media(entry: Entry) -> bool:
    path = PurePosixPath(entry.name)
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return path.suffix.lower() in _IMAGE_SUFFIXES | _AUDIO_SUFFIXES and not is_hidden


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise SetupError("Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


def _json_record(line_number: int, value: Any, text: str) -> Record:
    may_be_deep = text.count("[") + text.count("{") > _MAX_DEPTH
    if may_be_deep and _depth(value) > _MAX_DEPTH:
        return _unreadable(line_number, text, _TOO_DEEP)
    return Record(line_number, value if isinstance(value, dict) else {INPUTS: value})


def _unreadable(line_number: int, text: str, cause: str) -> Record:
    return Record(line_number, {UNREADABLE: text}, BadRequest(cause))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, list | dict)]:
        depth, level = depth + 1, []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth
