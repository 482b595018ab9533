"""Copies of the model in processes of their own, as DJL's workers are."""

import multiprocessing
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from carpool.errors import CarpoolError, SetupError
from carpool.platform import imports
from carpool.service.service import Service
from carpool.settings import Settings
from carpool_deploy.tuning.trial import Finished, Load, Sample, measure


class Loaded(NamedTuple):
    """What a copy has been loaded with."""

    rows: int
    tokens: int
    on_gpu: bool
    on_vllm: bool


class Replicas:
    """Several copies of the model, each in its own process, that run a trial at the same time."""

    def __init__(self, settings: Settings, count: int, sample: Sample) -> None:
        context = multiprocessing.get_context("spawn")
        self._links, self._processes = [], []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, settings, sample))
            process.start()
            theirs.close()
            self._links.append(ours)
            self._processes.append(process)
        self.loaded: Loaded = self._answers()[0]

    def measure(self, load: Load) -> list[Finished] | None:
        for link in self._links:
            link.send(load)
        results = self._answers()
        return None if None in results else results

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def _answers(self) -> list[Any]:
        try:
            answers = [link.recv() for link in self._links]
        except EOFError:
            answers = [SetupError("a copy of the model died, perhaps for lack of memory")]
        for answer in answers:
            if isinstance(answer, CarpoolError):
                self.close()
                raise answer
        return answers


def _serve(link: Connection, settings: Settings, sample: Sample) -> None:
    imports.preload()
    from carpool.platform.devices import choose_device

    try:
        service = Service.load(settings)
        engine = service.engine
        on_gpu, on_vllm = choose_device(settings).type == "cuda", service.settings.backend == "vllm"
        link.send(Loaded(engine.max_rows, engine.max_tokens, on_gpu, on_vllm))
        while True:
            link.send(measure(service, sample, link.recv()))
    except CarpoolError as error:
        link.send(error)
    except (EOFError, KeyboardInterrupt):
        pass
