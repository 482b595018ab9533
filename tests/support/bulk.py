"""Bulk jobs with a stand-in for the model, which returns what it is asked."""

from pathlib import Path

from carpool_deploy.bulk import job
from carpool_deploy.bulk.dataset import Dataset, ReadOptions
from support.commands import read_lines


class Echo:
    def __init__(self, answer=lambda row: row.input):
        self.answer = answer

    def identity(self):
        return "echo"

    def answers(self, dataset, skip):
        for row in dataset.rows(skip):
            yield row.record, row.error.as_json() if row.error else self.answer(row)


def run(name, content, output="out.jsonl", runner=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    job.run(Dataset(name, ReadOptions(**options)), output, runner or Echo())
    return read_lines(output) if output == "out.jsonl" else None
