"""Each output format: an input's columns, then its result or its error."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from carpool.errors import SetupError
from carpool.jobs.encoding import to_json
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool_deploy.bulk.dataset import Dataset
from carpool_deploy.bulk.places import Location
from carpool_deploy.bulk.readers import FORMATS, Record, import_pyarrow
from carpool_deploy.bulk.values import as_text, dumps

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
_PARQUET_ROWS = 1024


def is_error(result: Any) -> bool:
    return isinstance(result, dict) and {"error", "code"} <= result.keys()


class Writer:
    """JSON Lines. `encode` gives what the journal holds for one record."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        # An earlier run's output may be this run's input.
        taken, prefix = {*dataset.columns}, ""
        while taken & {prefix + name for name in ("output", "error", "line")}:
            prefix = f"carpool_{prefix}"
        self._output, self._error, self._line = (prefix + n for n in ("output", "error", "line"))

    def header(self) -> bytes:
        return b""

    def encode(self, record: Record, result: Any) -> bytes:
        own = dumps(record.columns)[:-1] + ", " * bool(record.columns)
        return f"{own}{to_json(self._added(record, result))[1:]}\n".encode()

    def _added(self, record: Record, result: Any) -> dict[str, Any]:
        if is_error(result):
            return {self._error: result["error"], self._line: record.line}
        return {self._output: result}


class CsvWriter(Writer):
    def header(self) -> bytes:
        # Without the byte-order mark, Excel guesses another encoding.
        names = [*self._dataset.columns, self._output, self._error, self._line]
        return "\ufeff".encode() + _csv_line(names)

    def encode(self, record: Record, result: Any) -> bytes:
        added = self._added(record, _bare_text(result))
        cells = [record.columns.get(name) for name in self._dataset.columns]
        return _csv_line(cells + [added.get(n) for n in (self._output, self._error, self._line)])


class ParquetWriter(Writer):
    """Parquet cannot be appended to, so the results wait in the journal and are joined at last."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._arrow = import_pyarrow()

    def encode(self, record: Record, result: Any) -> bytes:
        return f"{to_json(self._added(record, _bare_text(result)))}\n".encode()

    def convert(self, journal: Path, output: Path) -> None:
        arrow = self._arrow
        types = dict.fromkeys([*self._dataset.columns, self._output], arrow.null())
        known = {self._error: arrow.string(), self._line: arrow.int64()}
        if self._dataset.source.format == "parquet":
            with self._dataset.place.open() as file:
                known |= {field.name: field.type for field in arrow.parquet.read_schema(file)}
        for rows in self._batches(journal):
            for name in types.keys() - known.keys():
                types[name] = self._widened(types[name], [row.get(name) for row in rows])
        types |= known
        mixed = {name for name in types if types[name] is None or "struct<>" in str(types[name])}
        schema = arrow.schema({n: arrow.string() if n in mixed else types[n] for n in types})
        with arrow.parquet.ParquetWriter(output, schema) as writer:
            for rows in self._batches(journal):
                columns = {name: [row.get(name) for row in rows] for name in types}
                columns |= {name: list(map(_text_or_null, columns[name])) for name in mixed}
                writer.write_table(arrow.table(columns, schema))

    def _batches(self, journal: Path) -> Iterator[list[dict[str, Any]]]:
        with journal.open("rb") as lines:
            pairs = zip(self._dataset.records(), lines, strict=True)
            rows = (record.columns | json.loads(line) for record, line in pairs)
            while batch := list(islice(rows, _PARQUET_ROWS)):
                yield batch

    def _widened(self, so_far: Any, values: list[Any]) -> Any:
        """`None` for a column that has no one type, and is written as text."""
        arrow = self._arrow
        try:
            kinds = () if so_far is None else (so_far, arrow.array(values).type)
            schemas = [arrow.schema({"value": kind}) for kind in kinds]
            return (
                arrow.unify_schemas(schemas, promote_options="permissive")[0].type
                if kinds
                else None
            )
        except (arrow.ArrowException, OverflowError, UnicodeError):
            return None


def writer_for(output: Location, dataset: Dataset) -> Writer:
    writers = {"jsonl": Writer, "csv": CsvWriter, "parquet": ParquetWriter}
    if output.suffix == ".tsv" or not (kind := writers.get(FORMATS.get(output.suffix, ""))):
        raise SetupError("the output's name must end in .jsonl, .csv or .parquet")
    return kind(dataset)


def _bare_text(result: Any) -> Any:
    """In a table, generated text needs no object around it."""
    is_bare = isinstance(result, dict) and len(result) == 1
    return next(
        (result[k] for k in GENERATED_TEXT_KEYS.values() if is_bare and k in result), result
    )


def _text_or_null(value: Any) -> str | None:
    return None if value is None else as_text(value).encode(errors="backslashreplace").decode()


def _csv_line(values: list[Any]) -> bytes:
    texts = [as_text(value) for value in values]
    inert = [f"'{t}" if _FORMULA.match(t) and not _NUMBER.fullmatch(t) else t for t in texts]
    line = io.StringIO()
    # All in quotes, or a spreadsheet that splits at semicolons would find a formula after one.
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(inert)
    return line.getvalue().encode(errors="backslashreplace")
