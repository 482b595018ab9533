"""Reading and writing, with a stand-in for the model that returns what it is asked."""

import csv
import datetime
import decimal
import gzip
import io
import json
from pathlib import Path

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moto import mock_aws

from carpool.errors import SetupError
from carpool.protocol.records import CsvSplitter, LineSplitter
from carpool_deploy.bulk import locations
from carpool_deploy.bulk.json_items import json_items
from carpool_deploy.bulk.values import with_floats
from support.bulk import Echo, run

CLEAN = 'id,inputs\n007,"café, ""au lait"""\n1.10,"two\nlines; here"\n'
ROWS = [{"id": "007", "inputs": 'café, "au lait"'}, {"id": "1.10", "inputs": "two\nlines; here"}]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-no-bom.csv": CLEAN.encode("utf-16-be"),
    "utf32-no-bom.csv": CLEAN.encode("utf-32-le"),
    "crlf.csv": CLEAN.replace('"\n', '"\r\n').replace("inputs\n", "inputs\r\n"),
    "semicolons.CSV": CLEAN.replace(',"', ';"').replace("id,", "id;"),
    "hinted.csv": "sep=|\n" + CLEAN.replace(',"', '|"').replace("id,", "id|"),
    "tabs.tsv": CLEAN.replace(',"', '\t"').replace("id,", "id\t"),
    "gaps.csv": "\n" + CLEAN.replace("1.10", "\n,\n1.10") + ",\n\n",
    "title.csv": "Reviews, March; final\n\n" + CLEAN,
    "padded-title.csv": "Reviews,,\n" + CLEAN.replace("inputs\n", "inputs,\n"),
    "spaces.csv": CLEAN.replace("id,inputs", "id , inputs "),
    "zipped.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "clean.jsonl": JSON_LINES,
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "lines.json": JSON_LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name):
    assert run(name, SAVED[name]) == [row | {"output": row["inputs"]} for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "options", "inputs"),
    [
        ("a.csv", "ID,INPUTS\n1,x\n", {}, ["x"]),
        ("a.csv", "review\nfine; really\nbad\n", {}, ["fine; really", "bad"]),
        ("a.csv", '"a, b"\nc\n', {"has_header": False}, ["a, b", "c"]),
        ("a.csv", "Title\na;Body\n1;x, y\n", {"column": "body"}, ["x, y"]),
        ("a.csv", "inputs\ncafé\n".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("a.csv", "Question,context\nq,c\n", {}, [{"question": "q", "context": "c"}]),
        ("a.txt", "one\r\n\r\ntwo\u2028half\rthree", {}, ["one", "two\u2028half", "three"]),
        ("a.jsonl", '"x"\n["a", "b"]\n', {}, ["x", ["a", "b"]]),
        (
            "a.jsonl",
            '{"n": 1.50, "t": "{n}"}',
            {"template": '{{{T}}} {"k": {n}}'},
            ['{{n}} {"k": 1.50}'],
        ),
    ],
)
def test_which_part_of_a_row_is_the_input(name, content, options, inputs):
    assert [record["output"] for record in run(name, content, **options)] == inputs


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "a,b\n1,2\n", {}, 'choose one of "a", "b" with --column'),
        ("a.csv", "title,b\n1,2\n", {"template": "{titel}"}, 'did you mean "title"'),
        ("a.csv", "", {}, "has no records"),
        ("a.jsonl", "a,b\n1,2\n", {}, "line 1: the line is not valid JSON.*--format"),
        ("a.json", '[{"inputs": "a"},\n{"inputs": }]', {}, "Expecting value on line 2"),
        ("a.json", '["a", "b"', {}, "does not go on or end"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], {}, "cut short"),
        ("a.parquet", "text", {}, "cannot be read as Parquet"),
        ("a.xlsx", "PK", {}, "save the sheet as CSV"),
        ("missing.csv", None, {}, "there is no file"),
    ],
)
def test_an_unusable_input_names_its_cause_and_writes_nothing(name, content, options, message):
    with pytest.raises(SetupError, match=message):
        run(name, content, **options)
    assert not list(Path().glob("out*"))


def test_a_bad_row_gets_its_line_number_and_spoils_no_other():
    rows = b'id,inputs\n1,a\n2,b,c\n3,caf\xe9\n4,"never closed\n5,e\n\n6,"f\ng"\n7,5" nail\n'
    records = run("a.csv", rows)
    assert [record["id"] for record in records] == list("1234567")
    assert [r.get("output", r.get("line")) for r in records] == [
        "a",
        3,
        4,
        5,
        "e",
        "f\ng",
        '5" nail',
    ]
    assert records[1]["inputs"] == "b,c" and "--encoding" in records[2]["error"]


def test_rows_carry_parameters_and_values_keep_their_spelling():
    line = '{"inputs": "a", "id": 1.10, "big": 1E400, "output": 0, "parameters": {"top_k": 2}}'
    lines = f'{line}\n{{"id": 2}}\n{{broken\n{{"inputs": "b", "parameters": 5}}'
    runner = Echo(lambda row: row.parameters)
    good, *bad = run("a.jsonl", lines, runner=runner, parameters={"top_k": 1, "seed": 7})
    assert Path("out.jsonl").read_text().startswith(line[:-1])
    assert good["carpool_output"] == {"top_k": 2, "seed": 7}
    assert [record["carpool_line"] for record in bad] == [2, 3, 4]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_whatever_python_writes_as_json_is_read(name):
    line = '{"inputs": [0.50, 1e2], "tiny": 0.0000001, "half": "\\ud800\\u2028", "none": NaN}'
    assert run(name, line)[0]["output"] == [0.5, 100.0]
    assert Path("out.jsonl").read_text().startswith(line.replace("NaN}", "null,"))
    run(name, '{"inputs": "a", "x": 1.10, "y": 1.10}\n{"inputs": "b", "y": "c"}', "out.parquet")
    written = pq.read_table("out.parquet", columns=["x", "y"]).to_pydict()
    assert written == {"x": [1.1, None], "y": ["1.10", "c"]}


def test_a_file_on_s3_is_read_with_seeks_and_may_not_change_meanwhile():
    pq.write_table(pa.table({"inputs": ["a", "b"], "blob": [b"\xff", b""]}), "a.parquet")
    with mock_aws():
        locations.s3.cache_clear()
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="data")
        s3.upload_file("a.parquet", "data", "a.parquet")
        first, _ = run("s3://data/a.parquet", None)
        assert first == {"inputs": "a", "blob": {"b64": "/w=="}, "output": "a"}

        s3.put_object(Bucket="data", Key="long.txt", Body=bytes(3_000_000))
        location = locations.Location("s3://data/long.txt")
        with pytest.raises(SetupError, match="PreconditionFailed"), location.open() as file:
            s3.put_object(Bucket="data", Key="long.txt", Body=b"1" * 3_000_000)
            file.seek(2_900_000)
            file.read()


def test_text_in_a_csv_cannot_become_a_formula():
    texts = ["=1+1", " +cmd", "-2+3", "@SUM(A1)", "\t=1", "a;=1", "-0.5", "007"]
    runner = Echo(lambda row: {"generated_text": row.input})
    run("a.json", json.dumps(texts), "out.csv", runner)
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8-sig"))))
    assert [row["output"] for row in rows] == [*(f"'{text}" for text in texts[:5]), *texts[5:]]
    assert '"a;=1"' in Path("out.csv").read_text()


def test_parquet_keeps_its_types_and_infers_the_results():
    columns = {"inputs": ["a", None], "day": [datetime.date(2024, 1, 2)] * 2}
    table = pa.table(
        columns | {"price": [decimal.Decimal("1.10")] * 2, "n": pa.array([1, 2], pa.int8())}
    )
    pq.write_table(table, "a.parquet")
    run("a.parquet", None, "out.parquet", Echo(lambda row: [0.5, 1.5]))
    written = pq.read_table("out.parquet")
    assert written.select(table.column_names).equals(table)
    assert written["output"].to_pylist() == [[0.5, 1.5], None]
    assert written["line"].to_pylist() == [None, 2]
    assert run("a.parquet", None)[0] == {
        "inputs": "a",
        "day": "2024-01-02",
        "price": "1.10",
        "n": 1,
        "output": "a",
    }

    run("mixed.jsonl", '{"inputs": "a", "id": 1}\n{"inputs": "b", "id": "x"}', "mixed.parquet")
    assert pq.read_table("mixed.parquet")["id"].to_pylist() == ["1", "x"]


def test_a_folder_of_media_here_and_on_s3():
    files = {"b/2.PNG": b"two", "a.wav": b"one", "._a.wav": b"", "notes.txt": b""}
    expected = [{"file": "a.wav", "output": "one"}, {"file": "b/2.PNG", "output": "two"}]
    runner = Echo(lambda row: row.input.decode())
    with mock_aws():
        locations.s3.cache_clear()
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="data")
        for name, content in files.items():
            Path("media", name).parent.mkdir(parents=True, exist_ok=True)
            Path("media", name).write_bytes(content)
            s3.put_object(Bucket="data", Key=f"media/{name}", Body=content)
        Path("media/b/loop").symlink_to("..")
        assert run("media", None, runner=runner) == expected
        for _ in range(2):
            run("s3://data/media", None, "s3://data/out.jsonl.gz", runner)
        Path("out.jsonl").unlink()
        assert [r["output"] for r in run("s3://data/out.jsonl.gz", None, column="file")] == [
            "one",
            "two",
        ]
        s3.put_object(Bucket="data", Key="theirs.csv", Body=b"precious")
        with pytest.raises(SetupError, match="--overwrite"):
            run("media", None, "s3://data/theirs.csv", runner)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


CELLS = st.text(st.sampled_from('a,"\r\né😀 '))


@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=3)),
    st.integers(1, 9),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_csv_is_read_as_it_was_written_however_it_arrives(rows, size, charset):
    csv.writer(text := io.StringIO()).writerows(rows)
    lines, cutter = LineSplitter(None, 10_000, ""), CsvSplitter(10_000)
    fed = [
        line
        for piece in [*pieces(text.getvalue().encode(charset), size), b""]
        for line in lines.feed(piece)
    ]
    assert [row.cells for line in fed for row in cutter.feed(line)] == rows
    assert not list(cutter.finish())


VALUES = st.recursive(
    st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=5), st.lists, max_leaves=4
)


@given(st.lists(VALUES), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_is_read_as_it_was_written_however_it_arrives(items, size, indent):
    text = json.dumps(items, indent=indent)
    assert [
        with_floats(item.value) for item in json_items(iter(pieces(text, size)), 10_000)
    ] == items
