"""Surveys an input once, and then turns its records into what the model is asked."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from carpool.errors import (
    BadRequest,
    CarpoolError,
    SetupError,
    TooBig,
    as_setup_error,
    nearest,
    quote,
)
from carpool.platform.units import MIB
from carpool_deploy.bulk.places import Location
from carpool_deploy.bulk.readers import (
    FILE,
    FOLDER,
    INPUTS,
    UNREADABLE,
    Record,
    Source,
    format_of,
    is_media,
)
from carpool_deploy.bulk.tables import plain_name
from carpool_deploy.bulk.values import as_text, dumps
from carpool_deploy.terminal import say

PARAMETERS = "parameters"

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\"':\n]+)\}")
# Inputs that are objects may come as one column for each field.
_FIELD_SETS = (("question", "context"), ("text", "text_pair"), ("query", "texts"))
_MOST_COLUMNS = 10_000


@dataclass(frozen=True)
class ReadOptions:
    """How the user says that the input is to be read."""

    column: str | None = None
    template: str | None = None
    format: str | None = None
    encoding: str | None = None
    has_header: bool = True
    parameters: dict[str, Any] = field(default_factory=dict)


class InputRow(NamedTuple):
    record: Record
    input: Any = None
    parameters: dict[str, Any] | None = None
    error: CarpoolError | None = None


class Dataset:
    def __init__(self, location: str, reading: ReadOptions) -> None:
        if reading.column and reading.template:
            raise SetupError("give --column or --template, not both")
        self.reading = reading
        self.place = place = Location(location)
        self._wanted = [m[1] for m in _PLACEHOLDER.finditer(reading.template or "") if m[1]]
        if reading.template and not self._wanted:
            raise SetupError("the template names no column; write one as in {title}")
        self._wanted += [reading.column] if reading.column else []
        known = self._wanted or [INPUTS, *(names[0] for names in _FIELD_SETS)]
        with as_setup_error(f"cannot read {place}"):
            version = place.version()
            kind = format_of(place, version is not None, reading.format)
            self.source = Source(place, kind, reading.encoding, tuple(known), reading.has_header)
            self.version = version or self._folder_version()
            self.count, self.columns = self._survey()
        self._fields = self._choose_fields()

    def records(self) -> Iterator[Record]:
        with as_setup_error(f"cannot read {self.place}"):
            yield from self.source.records()

    def asks(self, skip: int = 0) -> Iterator[InputRow]:
        for record in islice(self.records(), skip, None):
            try:
                if record.error:
                    raise record.error
                cells = {plain_name(name): value for name, value in record.columns.items()}
                yield InputRow(record, self._input(cells), self._parameters(cells.get(PARAMETERS)))
            except CarpoolError as error:
                if error.code >= CarpoolError.code:
                    raise
                yield InputRow(record, error=error)

    def _survey(self) -> tuple[int, list[str]]:
        count, columns, first_error = 0, dict[str, None](), None
        for count, record in enumerate(self.source.records(), 1):  # noqa: B007
            columns |= dict.fromkeys(record.columns)
            first_error = first_error or (record.error and f"line {record.line}: {record.error}")
            if len(columns) > _MOST_COLUMNS:
                raise SetupError(f"{self.place} has over {_MOST_COLUMNS} columns")
        if not count:
            hint = "; if its one row is no header, pass --no-header" * (self.source.format == "csv")
            kind = "images or audio" if self.source.format == FOLDER else "records"
            raise SetupError(f"{self.place} has no {kind}{hint}")
        if list(columns) == [UNREADABLE]:
            raise SetupError(
                f"no record of {self.place} can be read ({first_error}); check --format"
            )
        return count, list(columns)

    def _folder_version(self) -> str:
        digest, others = hashlib.sha256(), 0
        for entry in self.place.entries():
            others += not is_media(entry)
            digest.update(json.dumps(entry).encode() if is_media(entry) else b"")
        if others:
            say(f"Skipping {others} files that are hidden, or are not images or audio.")
        return digest.hexdigest()

    def _choose_fields(self) -> list[str]:
        present = [plain_name(name) for name in self.columns]
        for name in self._wanted:
            if plain_name(name) not in present:
                close = nearest(name, present)
                hint = f'did you mean "{close}"?' if close else f"it has {self._listing()}"
                raise SetupError(f"{self.place} has no column {quote(name)}; {hint}")
        others = [name for name in present if name not in (PARAMETERS, UNREADABLE)]
        choices = [self._wanted, [INPUTS], *_FIELD_SETS, others * (len({*others}) == 1)]
        for names in ([plain_name(name) for name in choice] for choice in choices):
            if names and {*names} <= {*present}:
                self._warn_of_a_missing_header(names)
                return list(dict.fromkeys(names))
        raise SetupError(
            f'{self.place} has no column "inputs"; choose one of {self._listing()} with --column, '
            "or join several with --template"
        )

    def _warn_of_a_missing_header(self, names: list[str]) -> None:
        is_guess = self.source.format == "csv" and not self._wanted and len(self.columns) == 1
        if is_guess and names != [INPUTS]:
            say(f"Taking {quote(self.columns[0])} as the header; if it is not, pass --no-header.")

    def _listing(self) -> str:
        return ", ".join(map(quote, self.columns[:12]))

    def _input(self, cells: dict[str, Any]) -> Any:
        if self.source.format == FOLDER:
            return self._read_file(cells[FILE])
        for name in self._fields:
            if cells.get(name) is None:
                raise BadRequest(f"the row has no {quote(name)}")
        if self.reading.template:
            return _PLACEHOLDER.sub(
                lambda match: as_text(cells[plain_name(match[1])]) if match[1] else match[0][0],
                self.reading.template,
            )
        if len(self._fields) > 1:
            return {name: cells[name] for name in self._fields}
        match value := cells[self._fields[0]]:
            case {"bytes": bytes() as content}:  # How the datasets library stores media
                return content
        return value

    def _read_file(self, name: str) -> bytes:
        try:
            content = (self.place / name).read()
        except OSError as error:
            raise BadRequest(f"the file cannot be read: {error.strerror}") from None
        if len(content) > self.source.longest:
            raise TooBig(f"the file is over {self.source.longest // MIB} MiB")
        return content

    def _parameters(self, own: Any) -> dict[str, Any]:
        try:
            own = json.loads(own if isinstance(own, str) else dumps(own)) if own else {}
        except ValueError:
            raise BadRequest("parameters is not valid JSON") from None
        if not isinstance(own, dict):
            raise BadRequest(f"parameters must be an object, not {quote(own)}")
        if self.source.format == "parquet":  # Its structs give every row every field.
            own = {name: value for name, value in own.items() if value is not None}
        return {**self.reading.parameters, **own}
