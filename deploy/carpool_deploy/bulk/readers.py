"""Each input format as a stream of records."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from carpool.errors import BadRequest, CarpoolError, SetupError, unknown
from carpool.jobs.encoding import check_charset
from carpool.platform.units import MIB
from carpool.protocol.records import Line, Lines, charset_of
from carpool_deploy.bulk import tables
from carpool_deploy.bulk.json_items import json_items
from carpool_deploy.bulk.places import Entry, Location
from carpool_deploy.bulk.values import DECODER

INPUTS = "inputs"
FILE = "file"
UNREADABLE = "unreadable"
FOLDER = "folder"
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}
FORMATS |= {".parquet": "parquet", ".txt": "text", ".text": "text"}

_MEDIA = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
_MEDIA |= {".wav", ".flac", ".ogg", ".oga", ".mp3"}
_READ_BYTES = 256 * 1024
_PARQUET_ROWS = 64


class Record(NamedTuple):
    line: int
    """Where it starts in a text file. Otherwise, its number."""
    columns: dict[str, Any]
    error: CarpoolError | None = None


@dataclass(frozen=True)
class Source:
    place: Location
    format: str
    encoding: str | None = None
    known_columns: tuple[str, ...] = ()
    """Names that tell a CSV's header from a title above it."""
    has_header: bool = True
    longest: int = 64 * MIB

    def records(self) -> Iterator[Record]:
        if self.format == FOLDER:
            yield from map(Record, count(1), ({FILE: entry.name} for entry in self.media()))
            return
        with self.place.open() as file:
            yield from getattr(self, f"_{self.format}")(file)

    def media(self) -> Iterator[Entry]:
        return filter(is_media, self.place.entries())

    def _lines(self, file: IO[bytes]) -> Iterator[Line]:
        lines = Lines(self.encoding, self.longest, "name the file's with --encoding, as in cp1252")
        for data in chain(iter(partial(file.read, _READ_BYTES), b""), [b""]):
            yield from lines.feed(data)

    def _text(self, file: IO[bytes]) -> Iterator[Record]:
        for line in self._lines(file):
            if line.error or line.text.strip():
                yield Record(line.number, {INPUTS: line.text}, line.error)

    def _jsonl(self, file: IO[bytes]) -> Iterator[Record]:
        for number, columns, error in self._text(file):
            try:
                yield Record(number, _columns(DECODER.decode(columns[INPUTS])), error)
            except (ValueError, RecursionError) as problem:
                cause = getattr(problem, "msg", "it is nested too deeply")
                error = error or BadRequest(f"the line is not valid JSON: {cause}")
                yield Record(number, {UNREADABLE: columns[INPUTS]}, error)

    def _json(self, file: IO[bytes]) -> Iterator[Record]:
        """One array, read an item at a time, or objects one after another."""
        check_charset(self.encoding or "utf-8")
        charset = charset_of(head := file.read(_READ_BYTES), self.encoding)
        pieces = codecs.iterdecode(
            chain([head], iter(partial(file.read, _READ_BYTES), b"")), charset
        )
        try:
            for line, value in json_items(pieces, self.longest):
                yield Record(line, _columns(value))
        except UnicodeError:
            raise SetupError(f"{self.place} is not valid {charset}; pass --encoding") from None
        except ValueError as error:
            raise SetupError(f"{self.place} is not valid JSON: {error}") from None

    def _csv(self, file: IO[bytes]) -> Iterator[Record]:
        rows = tables.read(self._lines(file), self.known_columns, self.has_header, self.longest)
        return (Record(*row) for row in rows)

    def _parquet(self, file: IO[bytes]) -> Iterator[Record]:
        pyarrow = import_pyarrow()
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
            yield from map(
                Record, count(1), (row for batch in batches for row in batch.to_pylist())
            )
        except pyarrow.ArrowException as error:
            raise SetupError(f"{self.place} cannot be read as Parquet: {error}") from None


def format_of(place: Location, is_file: bool, stated: str | None) -> str:
    if not is_file:
        if next(place.entries(), None):
            return FOLDER
        raise SetupError(f"there is no file {place}, and no folder with files in it")
    if stated and stated not in FORMATS.values():
        raise SetupError(
            f"{unknown('format', stated, FORMATS.values())} (jsonl, json, csv, parquet, text)"
        )
    if place.suffix in (".xlsx", ".xls", ".ods") and not stated:
        raise SetupError(f"{place} is a workbook; save the sheet as CSV")
    if not (found := stated or FORMATS.get(place.suffix)):
        raise SetupError(f"cannot tell the format of {place} from its name; pass --format")
    return found


def is_media(entry: Entry) -> bool:
    path = PurePosixPath(entry.name)
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return path.suffix.lower() in _MEDIA and not is_hidden


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise SetupError("Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


def _columns(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {INPUTS: value}
