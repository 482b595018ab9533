"""Ten times the input costs each reader about ten times the work, malformed input included."""

import csv
import json
import sys
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool.errors import BadRequest, CarpoolError, TooBig
from carpool.protocol import json_body, records
from carpool.protocol.data_set_body import DataSetBody
from carpool.protocol.wire import CSV, JSON_LINES, RawRequest, decode_body
from carpool.settings import Settings
from carpool_deploy.bulk import readers, values
from carpool_deploy.bulk.dataset import Dataset, ReadOptions
from carpool_deploy.client import streams

CSV_TEXTS = {
    "every line reopens a quote": lambda n: 'a","b\n' * n,
    "and the last misplaces one": lambda n: 'a","b\n' * n + 'a"b\n',
    "and the last closes it": lambda n: 'a","b\n' * n + 'a"\n',
    "a quote never closes": lambda n: '"a\n' + 'b""\n' * n,
    "spaces before quotes": lambda n: 'a", "b\n' * n,
    "lone quotes": lambda n: '"\n' * n,
    "one long line": lambda n: '"a",' * n,
    "blank lines": lambda n: "\r\n" * n + "a",
}
JSON_TEXTS = {
    "items": lambda n: "[" + '{"inputs": 1.5},\n' * n + "1]",
    "one long item": lambda n: "[[" + "1.5," * n + "1]]",
    "a string never closes": lambda n: '["' + "\\\\ " * n,
    "a fault at the start": lambda n: "[x" + ",1" * n,
    "closing brackets": lambda n: "]" * n,
    "bad lines": lambda n: '{"inputs":\n' * n,
}


@pytest.fixture
def work_of(monkeypatch):
    """Counts the lines of Python that run, and the characters that are handed to C parsers."""
    count = 0
    real_reader, real_decode = csv.reader, values.DECODER.raw_decode

    def reader(texts, **options):
        nonlocal count
        count += sum(map(len, texts))
        return real_reader(texts, **options)

    def raw_decode(text, idx):
        nonlocal count
        end = len(text)
        try:
            value, end = real_decode(text, idx)
        finally:
            count += end - idx
        return value, end

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    def measure(read, text):
        nonlocal count
        count, previous = 0, sys.gettrace()
        sys.settrace(trace)
        try:
            with suppress(CarpoolError):
                read(text)
        finally:
            sys.settrace(previous)
        return count

    monkeypatch.setattr(csv, "reader", reader)
    monkeypatch.setattr(values.DECODER, "raw_decode", raw_decode)
    return measure


def assert_linear(work_of, read, text_of):
    work_of(read, text_of(1))  # The first call also imports modules and fills caches.
    small, large = work_of(read, text_of(250)), work_of(read, text_of(2500))
    assert large <= 13 * small


def body_records(text, media_type=CSV):
    """The body arrives in small pieces, so that work which is repeated for each one shows."""
    data = text.encode()
    pieces = iter([*(data[start : start + 16] for start in range(0, len(data), 16)), b""])
    raw = RawRequest(b"", media_type, more=pieces.__next__)
    return list(DataSetBody(raw, Settings(task="text-generation")).records())


@pytest.mark.parametrize("case", CSV_TEXTS)
@pytest.mark.parametrize("max_lines", [100, 100_000])
def test_a_csv_body(work_of, monkeypatch, case, max_lines):
    monkeypatch.setattr(records, "_MAX_LINES_PER_ROW", max_lines)
    assert_linear(work_of, body_records, CSV_TEXTS[case])


def test_each_line_that_reopens_a_quote_gets_its_own_error():
    read = body_records('a","b\n' * 2000)
    assert [number for number, _ in read] == list(range(1, 2001))
    assert {str(error) for _, error in read} == {"a quote opens in this row and does not close"}


@pytest.mark.parametrize(
    ("suffix", "case"),
    [("csv", case) for case in CSV_TEXTS]
    + [(suffix, case) for suffix in ("json", "jsonl") for case in JSON_TEXTS],
)
def test_a_file(work_of, monkeypatch, tmp_path, suffix, case):
    def read(text):
        (path := tmp_path / f"a.{suffix}").write_text(text)
        list(Dataset(str(path), ReadOptions()).rows())

    monkeypatch.setattr(readers, "_READ_SIZE", 16)
    assert_linear(work_of, read, (CSV_TEXTS | JSON_TEXTS)[case])


@pytest.mark.parametrize("case", JSON_TEXTS)
def test_json_bodies_and_streams(work_of, monkeypatch, case):
    monkeypatch.setattr(json_body, "_PIECE_BYTES", 16)
    for read in (
        lambda text: decode_body(RawRequest(text.encode())),
        lambda text: body_records(text, JSON_LINES),
        lambda text: list(streams.lines(char.encode() for char in text)),
    ):
        assert_linear(work_of, read, JSON_TEXTS[case])


@pytest.mark.parametrize(
    ("unit", "count", "error"),
    [(b"[", 4_000_000, BadRequest), (b'{"":{}},', 1_400_000, TooBig), (b"1,", 4_000_001, TooBig)],
)
def test_json_limits_apply_before_the_memory_is_spent(unit, count, error):
    body = b"[" + unit * count
    tracemalloc.start()
    try:
        with pytest.raises(error, match=r"nested more than|send it in parts"):
            decode_body(RawRequest(body))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 12_000_000


@pytest.mark.parametrize("media_type", [CSV, JSON_LINES])
def test_a_long_run_of_blank_lines_gives_the_thread_back(media_type):
    raw = RawRequest(b"\n" * 35_000 + b'"a"', media_type)
    *pauses, (line_number, _) = DataSetBody(raw, Settings(task="text-generation")).records()
    assert (pauses, line_number) == ([None] * 3, 35_001)


def test_a_csv_row_of_millions_of_cells_is_refused_unsplit():
    raw = RawRequest(b"," * 2_000_000 + b"\nnext", CSV)
    (_, refusal), (_, record) = DataSetBody(raw, Settings(task="text-generation")).records()
    assert (refusal.code, decode_body(record)) == (413, {"inputs": "next"})


@given(st.lists(st.text('\\"[]{},a'), max_size=4), st.integers(1, 9))
def test_only_brackets_outside_strings_count_as_depth(texts, piece_bytes):
    def nested(depth):
        inner = "[" * (depth - 1) + json.dumps(texts) + "]" * (depth - 2)
        return RawRequest(f"{inner[0]}{json.dumps(texts)},{inner[1:]}]".encode())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_PIECE_BYTES", piece_bytes)
        assert decode_body(nested(64))[0] == texts
        with pytest.raises(BadRequest, match="nested more than 64"):
            decode_body(nested(65))
