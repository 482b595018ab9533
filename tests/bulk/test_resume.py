import multiprocessing
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from carpool.errors import SetupError
from carpool_deploy.bulk import journal
from carpool_deploy.bulk.journal import read_state
from support.commands import carpool, read_lines, run_killably, write_lines
from support.in_process import shared_model
from support.oracle import oracle
from support.samples import close_to
from support.servers import wait_until

ROWS = 5000


def rows_done(output):
    state = read_state(Path(f"{output}.carpool"))
    return state.rows if state else 0


@pytest.fixture(scope="module")
def forks():
    """Each child starts with torch already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "transformers.models.auto.tokenization_auto",
            "carpool.generation.engine",
            "carpool_deploy.bulk.job",
        ]
    )
    return context


@pytest.mark.parametrize("task", ["text-generation", "embedding"])
@pytest.mark.slow("embedding")
def test_ten_random_kills_leave_the_output_of_one_run(tiny, forks, task):
    choose = random.Random(5)
    rows = [{"id": n, "inputs": f"row {n} " * choose.randint(1, 3)} for n in range(ROWS)]
    rows[77]["inputs"] = None
    if task == "text-generation":
        for row in rows:
            row["parameters"] = {
                "max_new_tokens": 2,
                "do_sample": row["id"] % 2 == 1,
                "seed": row["id"],
            }
    command = ["run", write_lines("in.jsonl", rows), "--model", tiny(), f"--set=task={task}", "-o"]
    assert carpool(*command, "whole.jsonl").exit_code == 1
    for mark in sorted(choose.sample(range(1, ROWS - 1500), 10)):
        child = forks.Process(target=run_killably, args=[Path.cwd(), *command, "out.jsonl"])
        least = max(mark, rows_done("out.jsonl") + 1)
        child.start()
        wait_until(lambda least=least: rows_done("out.jsonl") >= least)
        time.sleep(choose.random() * 0.005)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        with Path("out.jsonl").open("a") as file:
            file.write('{"id": "half a rec')
    result = carpool(*command, "out.jsonl")
    assert "Continuing after row" in result.stderr and "5,000 rows" in result.stderr
    assert result.exit_code == 1 and "1 failed" in result.stderr
    records = read_lines("out.jsonl")
    assert [record["id"] for record in records] == list(range(ROWS))
    assert records == close_to(read_lines("whole.jsonl"))
    assert records[77]["line"] == 78
    if task == "text-generation":
        assert records[4]["output"]["generated_text"] == oracle(tiny()).text(
            rows[4]["inputs"], max_new_tokens=2
        )
        assert records[5]["output"] == shared_model(tiny()).generate(
            rows[5]["inputs"], rows[5]["parameters"]
        )


@pytest.fixture
def command(tiny):
    write_lines("in.jsonl", [{"id": n, "inputs": f"row {n}"} for n in range(300)])
    return [
        "run",
        "in.jsonl",
        "--model",
        shutil.copytree(tiny(), "./llama"),
        "-p",
        "max_new_tokens=1",
        "-o",
    ]


def fill_the_disk_during(*arguments):
    """The kernel refuses writes past this size, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "_SAVE_SECONDS", 0)
        real = journal.Journal.save

        def limited(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
            try:
                real(self)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        patch.setattr(journal.Journal, "save", limited)
        with pytest.raises(SetupError, match=r"cannot write .* the same command continues"):
            carpool(*arguments)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_full_disk(command, suffix):
    carpool(*command, f"whole.{suffix}")
    fill_the_disk_during(*command, output := f"out.{suffix}")
    assert 0 < rows_done(output) < 300
    assert carpool(*command, output).exit_code == 0
    read = pq.read_table if suffix == "parquet" else Path.read_bytes
    assert read(Path(output)) == read(Path(f"whole.{suffix}"))
    assert "already complete" in carpool(*command, output).stderr
    assert sorted(path.name for path in Path().glob("out*")) == [output, f"{output}.carpool"]


def retrain():
    with Path("llama/model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\0\0")


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda: write_lines("in.jsonl", ["other"]), [], "the input changed"),
        (retrain, [], "the model changed"),
        (None, ["--set=dtype=bfloat16"], "the model changed"),
        (None, ["-p", "seed=1"], "the parameters changed"),
        (None, ["--template={id}"], "way of reading the input changed"),
        (lambda: Path("out.jsonl").write_text("precious" * 999), [], "changed by something else"),
        (lambda: Path("out.jsonl.carpool").unlink(), [], "is not from this run"),
        (lambda: journal.lock(Path("out.jsonl.carpool-lock")), [], "another carpool run"),
    ],
)
def test_it_refuses_to_go_on_from_something_else(command, change, flags, message):
    fill_the_disk_during(*command, "out.jsonl")
    change and change()
    before = Path("out.jsonl").read_bytes()
    with pytest.raises(SetupError, match=message):
        carpool(*command, "out.jsonl", *flags)
    assert Path("out.jsonl").read_bytes() == before


def test_batch_settings_may_change_and_overwrite_starts_again(command):
    fill_the_disk_during(*command, "out.jsonl")
    assert "Continuing" in carpool(*command, "out.jsonl", "--set=max_batch_inputs=7").stderr
    assert "Continuing" not in carpool(*command, "out.jsonl", "--overwrite", "-p", "seed=1").stderr
    assert len(read_lines("out.jsonl")) == 300
    with pytest.raises(SetupError, match="the output is the input"):
        carpool(*command, "./in.jsonl", "--overwrite")
