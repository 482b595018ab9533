"""The `carpool` command in this process, which spares each test the import of torch."""

import json
import os
from pathlib import Path

from typer.testing import CliRunner

from carpool_deploy.bulk import journal
from carpool_deploy.cli.app import app


def carpool(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def run_killably(folder, *arguments):
    """In a child process. It saves often, so that a short job has many places to be killed in."""
    os.chdir(folder)
    journal._SAVE_SECONDS = 0.0002
    carpool(*arguments)
