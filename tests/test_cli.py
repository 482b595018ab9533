import json
import os
import socket
import subprocess
from importlib.metadata import version

import pytest

from carpool_deploy.terminal import escape_control_chars
from support.names import GPT2, S
from support.oracle import oracle
from support.servers import CARPOOL


def carpool(*arguments, **options):
    return subprocess.run([*CARPOOL, *arguments], capture_output=True, **options)


def test_help_imports_nothing_slow():
    imports = carpool("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, text=True)
    assert "generate" in imports.stdout
    assert not any(f" {name}\n" in imports.stderr for name in ("torch", "pydantic", "boto3"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --prot 1", "No such option"),
        ("serve --set dtpye=fp16", 'did you mean "dtype"'),
        ("serve --set dtype", "--set takes KEY=VALUE"),
        ("serve --djl fast", "--djl takes rolling or dynamic"),
        ("serve --djl", "djl-serving is not on PATH; install it"),
        ("serve org/model", "to name a model, use --model"),
        ("generate hi -p temprature=1", 'did you mean "temperature"'),
        ("generate", "no prompt"),
        ("bench --workload mixd", 'did you mean "mixed"'),
        ("bench --url localhost:1", "must start with http://"),
    ],
)
def test_a_mistake_is_one_line_with_the_fix(arguments, message):
    result = carpool(*arguments.split(), env=os.environ | {"PATH": ""}, input="", text=True)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert message in line


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = carpool("serve", "--port", str(taken.getsockname()[1]), text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "choose another --port" in result.stderr


def test_generate_answers_the_good_prompts_and_reports_the_bad():
    result = carpool("generate", "--model", GPT2, "--max-new-tokens=4", "", S, text=True)
    assert result.stdout == oracle(GPT2).text(S, max_new_tokens=4) + "\n"
    assert result.returncode == 1
    assert "prompt 1: the prompt is empty" in result.stderr


def test_generate_reads_a_file_as_windows_saves_it(tiny):
    piped = "één\r\n\r\ntwo\r\n".encode("utf-16")
    result = carpool("generate", "--model", tiny(), "--json", "-p", "num_beams=2", input=piped)
    texts = [json.loads(line)["generated_text"] for line in result.stdout.splitlines()]
    assert texts == [oracle(tiny()).text(prompt, num_beams=2) for prompt in ("één", "two")]


def test_model_text_cannot_drive_the_terminal():
    assert escape_control_chars("a\x1b[2J\x9b\r\né") == "a\\x1b[2J\\x9b\\r\né"


def test_bench_beside_transformers(tiny):
    result = carpool("bench", "--model", tiny(), "--workload=single", "--runs=1", "--json")
    assert result.returncode == 0, result.stderr
    single = json.loads(result.stdout)["workloads"]["single"]
    assert single["vs_padded"] == pytest.approx(single["carpool"] / single["padded"])
    assert single["vs_continuous"] == pytest.approx(single["carpool"] / single["continuous"])


def test_the_version_is_the_installed_one():
    printed = carpool("--version", check=True).stdout
    assert printed.decode() == f"carpool {version('carpool')}\n"
