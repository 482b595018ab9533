"""Rows in equal records out, or the command fails and says why."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from carpool.errors import BadRequest, CarpoolError, SetupError
from carpool_deploy.bulk import journal
from carpool_deploy.bulk.dataset import Dataset, ReadOptions
from carpool_deploy.bulk.job import run as run_job
from carpool_deploy.bulk.remote import Remote
from carpool_deploy.client.client import Client
from support.bulk import Echo, run
from support.commands import carpool, read_lines, write_lines
from support.servers import CARPOOL, serving

HOOKS = """
def preprocess(body):
    if any("poison" in text for text in body["inputs"]):
        raise KeyError
    return body
"""


@pytest.mark.parametrize(
    ("content", "options", "inputs"),
    [
        ("word\napple\npear\nquestion\nbanana", {}, ["apple", "pear", "question", "banana"]),
        ("word\napple\nInputs\nbanana", {}, ["apple", "Inputs", "banana"]),
        ("word\n\ninputs\nbanana", {}, ["inputs", "banana"]),
        ("word\napple\nx;inputs\npear\nfig", {}, ["apple", "x;inputs", "pear", "fig"]),
        ("prompt\nint a; int b\nint c; int d", {}, ["int a; int b", "int c; int d"]),
        ("a; b\nc\nd", {"has_header": False}, ["a; b", "c", "d"]),
        (",text\n0,text\n1,b", {"column": "text"}, ["text", "b"]),
        ("Sales\nMarch,2024\nid,day,inputs\n1,Mon,a", {}, ["a"]),
        ("Text,text\nA,b", {"column": "Text"}, ["A"]),
        ("Text,text\nA,b", {"column": "text"}, ["b"]),
        ("Text,text\nA,b", {"template": "{text}{Text}"}, ["bA"]),
        ("inputs,Inputs\na,B", {}, ["a"]),
        ("a,a_3,a\n1,2,3", {"template": "{a}{a_3}{a_3_3}"}, ["123"]),
        ('id, inputs\n1, "Awful, broke"\n2, "two\nlines"', {}, ["Awful, broke", "two\nlines"]),
        (
            'id,inputs\n"1, ""a""", b\n2, "Hi" I said\n3, "open',
            {},
            [" b", ' "Hi" I said', ' "open'],
        ),
    ],
)
def test_no_csv_row_or_column_is_guessed_away(content, options, inputs):
    assert [record["output"] for record in run("a.csv", content, **options)] == inputs


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n3,inputs\n4,5", {}, 'choose one of "a", "b"'),
        ("a,b\n1,2\n\n3,inputs\n4,5", {}, 'choose one of "a", "b"'),
        ("word\nquestion\nbanana", {"column": "question"}, 'no column "question"; it has "word"'),
        ("Text,text\nA,b", {"column": "TEXT"}, 'could be "Text" or "text"'),
        ("Text,text\nA,b", {}, 'choose one of "Text", "text"'),
    ],
)
def test_a_csv_that_could_lose_rows_or_mean_two_columns_is_refused(content, options, message):
    with pytest.raises(SetupError, match=message):
        run("a.csv", content, **options)


def test_a_skipped_title_is_named(capsys):
    run("a.csv", "Sales\n\nMarch\nid,inputs\n1,a")
    assert "title above the header, on line 1, 3." in capsys.readouterr().err


def test_a_title_as_wide_as_the_header_is_skipped_only_when_asked(capsys):
    assert len(run("a.csv", "Sales\n\ninputs\na")) == 2
    assert "if it is the header, pass --skip-lines 2." in capsys.readouterr().err
    run("a.csv", None, "b.jsonl", skip_lines=2)
    assert read_lines("b.jsonl") == [{"inputs": "a", "output": "a"}]


def test_a_key_matches_in_any_case_unless_a_record_has_two_spellings():
    alike = run("a.jsonl", '{"Text": "a"}\n{"text": "b"}', column="text")
    assert [record["output"] for record in alike] == ["a", "b"]
    run("b.jsonl", '{"Text": "A", "text": "a"}\n{"Text": "B"}', "b.out.jsonl", column="text")
    assert [record.get("output") for record in read_lines("b.out.jsonl")] == ["a", None]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
@pytest.mark.parametrize(("name", "depth"), [("a.jsonl", 600), ("a.jsonl", 9999), ("a.json", 600)])
def test_a_side_column_that_is_nested_too_deeply_costs_one_row(name, depth, output):
    deep = '{"inputs": "b", "side": ' + '{"a":' * depth + "1" + "}" * depth + "}"
    Path(name).write_text(f'{{"inputs": "a"}}\n{deep}\n{{"inputs": "c"}}')
    state = run_job(Dataset(name, ReadOptions()), output, Echo())
    assert (state.rows, state.failed) == (3, 1)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_the_deepest_record_that_is_allowed_is_written(output):
    deep = '{"inputs": "b", "side": ' + "[" * 499 + "1.10" + "]" * 499 + "}"
    run("a.jsonl", deep, output)
    if output == "out.parquet":
        assert "[[1.10]]" in pq.read_table(output)["side"][0].as_py()
    else:
        assert "[[1.10]]" in Path(output).read_text()


def test_parameters_that_are_nested_too_deeply_cost_one_row():
    bad, good = run("a.csv", "inputs,parameters\na," + "[" * 9999 + "\nb,")
    assert (bad["error"], good["output"]) == ("parameters is not valid JSON", "b")


def save_over(path):
    Path("copy").write_bytes(path.read_bytes())
    Path("copy").replace(path)


def edit_in_place(path):
    with path.open("r+b") as file:
        file.write(b" ")


@pytest.mark.parametrize(
    "change", [save_over, edit_in_place, Path.unlink, lambda p: os.truncate(p, 9)]
)
@pytest.mark.parametrize(
    ("output", "growing"), [("out.jsonl", "out.jsonl"), ("o.csv.gz", "o.csv.gz.carpool-rows")]
)
def test_an_output_that_is_changed_during_the_run(change, output, growing, monkeypatch):
    def answer(row):
        if row.input == "3":
            change(Path(growing))
        return row.input

    monkeypatch.setattr(journal, "_SAVE_SECONDS", 0)
    with pytest.raises(SetupError, match="changed by something else during the run"):
        run("a.txt", "1\n2\n3\n4\n5", output, Echo(answer))


def test_an_input_that_is_changed_during_the_run_is_not_joined_to_old_results():
    def answer(row):
        Path("a.txt").write_text("c\nd")
        return row.input

    with pytest.raises(SetupError, match=r"a\.txt changed during the run"):
        run("a.txt", "a\nb", "out.parquet", Echo(answer))
    assert not Path("out.parquet").exists()


def test_half_a_record_after_the_last_row_is_dropped():
    whole = run("a.txt", "a\nb")
    state = journal.read_state(state_path := Path("out.jsonl.carpool"))
    state.published = None
    journal.save_state(state_path, state)
    with Path("out.jsonl").open("a") as file:
        file.write('{"inputs": "ha')
    assert run("a.txt", None) == whole


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_an_old_run_that_skipped_rows_continues_only_if_that_is_asked_for(output):
    def stop(row):
        if row.input == "fig":
            raise KeyboardInterrupt
        return row.input

    with pytest.raises(KeyboardInterrupt):
        run("a.csv", "word\napple\nquestion\nbanana\nfig", output, Echo(stop), skip_lines=2)
    with pytest.raises(SetupError, match="number of skipped lines changed"):
        run("a.csv", None, output)
    state = journal.read_state(state_path := Path(f"{output}.carpool"))
    del state.job["number of skipped lines"]  # This is the state as version 0.1.0 wrote it.
    journal.save_state(state_path, state)
    with pytest.raises(SetupError, match="begun with another row as the header"):
        run("a.csv", None, output)
    run("a.csv", None, output, skip_lines=2)
    records = read_lines(output) if output == "out.jsonl" else pq.read_table(output).to_pylist()
    assert [record["output"] for record in records] == ["banana", "fig"]


def test_a_mistyped_option_of_a_one_pass_task_stops_the_run_before_any_row(tiny):
    command = ["run", write_lines("in.jsonl", ["a", "b"]), "--model", tiny(), "-o", "out.jsonl"]
    with pytest.raises(BadRequest, match='unknown parameter "normalise"'):
        carpool(*command, "--set=task=embedding", "-p", "normalise=true")
    assert read_lines("out.jsonl") == []


@pytest.fixture(scope="module")
def hooked(tiny, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("bundle")
    (bundle / "model").mkdir()
    (bundle / "model/hooks.py").write_text(HOOKS)
    (bundle / "serving.properties").write_text("")
    with serving("embedded", tiny(), bundle=bundle) as server:
        yield server


def run_on(server, texts, *flags):
    source = write_lines("in.jsonl", texts)
    return carpool("run", source, "--endpoint", server.url, "-o", "out.jsonl", *flags)


@pytest.mark.parametrize("bad_lines", [[21], list(range(1, 34))])
def test_a_row_on_which_a_hook_raises_gets_an_error_record(hooked, bad_lines):
    texts = ["poison" if line in bad_lines else f"row {line}" for line in range(1, 41)]
    assert run_on(hooked, texts, "-p", "max_new_tokens=1").exit_code == 1
    records = read_lines("out.jsonl")
    assert [record["inputs"] for record in records] == texts
    assert [record["line"] for record in records if "output" not in record] == bad_lines
    assert records[20]["error"] == "the preprocess hook raised KeyError"


def test_an_endpoint_that_fails_on_every_row_stops_the_run(hooked):
    with pytest.raises(CarpoolError, match="hook raised KeyError"):
        run_on(hooked, ["poison"] * 3)
    assert read_lines("out.jsonl") == []


def test_one_failed_part_of_a_split_request_is_not_blamed_on_all_its_rows(hooked):
    dataset = Dataset(write_lines("in.jsonl", ["a", "b", "c", "poison"]), ReadOptions())
    run_job(dataset, "out.jsonl", Remote(Client(hooked.url, max_inputs=2)))
    assert [record.get("line") for record in read_lines("out.jsonl")] == [None, None, None, 4]


@pytest.mark.parametrize(
    ("typo", "message"), [("temprature=1", "did you mean"), ("top_p=high", "top_p should be")]
)
def test_a_mistyped_parameter_stops_a_remote_run_before_any_row(hooked, typo, message):
    texts = [{"id": 0}, "a", "b"]
    with pytest.raises(BadRequest, match=message):
        run_on(hooked, texts, "-p", typo)
    assert read_lines("out.jsonl") == []
    run_on(hooked, texts, "-p", "max_new_tokens=1")
    assert ["output" in record for record in read_lines("out.jsonl")] == [False, True, True]


def test_ctrl_c_does_not_wait_for_a_frozen_server():
    source = write_lines("in.jsonl", ["a", "b"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [*CARPOOL, "run", source, "--endpoint", url, "-o", "out.jsonl"],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            listener.accept()[0].close()  # This call asks which model is served.
            with listener.accept()[0]:
                process.send_signal(signal.SIGINT)
                _, printed = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and b"Traceback" not in printed
    assert json.loads(Path("out.jsonl.carpool").read_text())["rows"] == 0
