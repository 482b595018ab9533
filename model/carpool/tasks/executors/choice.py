"""Chooses the executor for a task."""

from typing import Any

from carpool.tasks.executors.base import Executor
from carpool.tasks.executors.sentence_model import SentenceModelExecutor
from carpool.tasks.sentence_model import SentenceModelEmbedding
from carpool.tasks.task import Task
from carpool.tasks.tensors import TensorTask


def load_executor(task: Task[Any]) -> tuple[Executor, list[str]]:
    """Returns the executor, and the settings whose speed-ups failed their self-checks."""
    if isinstance(task, SentenceModelEmbedding):
        return SentenceModelExecutor(task), []
    # The others are imported on demand, because each brings large libraries with it.
    if not isinstance(task, TensorTask):
        from carpool.tasks.executors.pipeline import PipelineExecutor
        from carpool.tasks.pipelines import PipelineTask

        assert isinstance(task, PipelineTask)
        return PipelineExecutor(task.pipeline), []
    from carpool.tasks.executors import compiled, eager

    if task.settings.shapes or compiled.programs_in(task.checkpoint.location):
        return compiled.CompiledExecutor(task), []
    return eager.load(task)
