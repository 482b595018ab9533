"""What answers a data set: the model in this process, or an endpoint."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Protocol

from carpool.api import Model
from carpool.errors import BadRequest, CarpoolError, Overloaded, TooBig, Unavailable
from carpool.jobs.parameters import Parameters
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.models.checkpoint import Checkpoint
from carpool.platform import imports
from carpool.platform.units import MIB
from carpool.service.service import Service
from carpool.settings import Settings
from carpool_deploy.bulk.dataset import Dataset, InputRow
from carpool_deploy.bulk.readers import Record
from carpool_deploy.bulk.writers import is_error
from carpool_deploy.client.client import Client

Answers = Generator[tuple[Record, Any], None, None]

_SHAPING_ANSWERS = (
    "task",
    "dtype",
    "quantize",
    "truncate",
    "max_model_len",
    "default_max_new_tokens",
)
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pt2", "config.json", "tokenizer.json")
_ROWS_PER_REQUEST, _BYTES_PER_REQUEST = 16, 3 * MIB
_MOST_REQUESTS = 128
_SLOW_SECONDS = 20  # SageMaker cuts a call off at 60.


class Runner(Protocol):
    def identity(self) -> object:
        """Changes when the answers could."""

    def answers(self, dataset: Dataset, skip: int) -> Answers:
        """In order. A row's own fault is its result; any other is raised."""


class InProcess:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def identity(self) -> object:
        imports.preload()
        checkpoint = Checkpoint.find(self.settings)
        checkpoint.config()  # A mistake in the name should not read as a changed model.
        return {
            "files": [_files(part) for part in (checkpoint, checkpoint.adapter) if part],
            "reply_format": self.settings.inputs_format,
            **{name: getattr(self.settings, name) for name in _SHAPING_ANSWERS},
        }

    def answers(self, dataset: Dataset, skip: int) -> Answers:
        with Model(Service.load(self.settings)) as model:
            if model.task in GENERATED_TEXT_KEYS:  # Or every row would fail for one typo.
                Parameters.parse(dataset.reading.parameters)
            yield from answer_with(model, dataset.asks(skip))


def answer_with(model: Model, asks: Iterable[InputRow]) -> Answers:
    """A row that is already bad goes through as an empty input, which keeps its place in line."""
    waiting: deque[tuple[Record, CarpoolError | None]] = deque()
    parameters: deque[dict[str, Any]] = deque()

    def inputs() -> Iterator[Any]:
        for ask in asks:
            waiting.append((ask.record, ask.error))
            parameters.append(ask.parameters or {})
            yield ask.input

    each = iter(lambda: parameters.popleft() if parameters else None, None)
    for result in model.map(inputs(), each):
        record, error = waiting.popleft()
        yield record, error.as_json() if error else _unless_passing(result)


class Remote:
    """Adds a request in flight for each quick answer, and halves them on a 429 or a slow one."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self.concurrency = 2.0
        self._doubles_below = float(_MOST_REQUESTS)
        self._halved_at = 0.0
        client.on_overload = self._back_off

    def identity(self) -> object:
        return {"endpoint": self._client.endpoint, "serves": self._client.serves()}

    def answers(self, dataset: Dataset, skip: int) -> Answers:
        source = chunks(dataset.asks(skip), _ROWS_PER_REQUEST, _BYTES_PER_REQUEST)
        sent: deque[Future[list[tuple[Record, Any]]]] = deque()
        pool = ThreadPoolExecutor(_MOST_REQUESTS)
        try:
            while True:
                running = [future for future in sent if not future.done()]
                while len(running) < self.concurrency and len(sent) < 4 * self.concurrency:
                    if not (chunk := next(source, None)):
                        break
                    sent.append(pool.submit(self._answer, chunk))
                    running.append(sent[-1])
                if not sent:
                    return
                if not sent[0].done():
                    wait(running, return_when=FIRST_COMPLETED)
                while sent and sent[0].done():
                    yield from sent.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _answer(self, chunk: list[InputRow]) -> list[tuple[Record, Any]]:
        started = time.monotonic()
        results = iter(self._predict([ask for ask in chunk if not ask.error]))
        if time.monotonic() - started > _SLOW_SECONDS:
            self._back_off()
        with self._lock:
            step = 1 if self.concurrency < self._doubles_below else 1 / self.concurrency
            self.concurrency = min(self.concurrency + step, _MOST_REQUESTS)
        return [
            (ask.record, ask.error.as_json() if ask.error else _unless_passing(next(results)))
            for ask in chunk
        ]

    def _predict(self, asks: list[InputRow]) -> list[Any]:
        try:
            inputs, parameters = [ask.input for ask in asks], [ask.parameters for ask in asks]
            return list(self._client.predict(inputs, parameters)) if asks else []
        except CarpoolError as error:
            if not isinstance(error, BadRequest | TooBig):
                raise
            # A request whose inputs are all bad reports only the first.
            alone = len(asks) == 1
            return [error.as_json()] if alone else [r for a in asks for r in self._predict([a])]

    def _back_off(self) -> None:
        with self._lock:
            if time.monotonic() - self._halved_at > 1:  # One burst of refusals is one signal.
                self.concurrency = self._doubles_below = max(1, self.concurrency / 2)
                self._halved_at = time.monotonic()


def chunks(asks: Iterable[InputRow], most_rows: int, most_bytes: int) -> Iterator[list[InputRow]]:
    chunk: list[InputRow] = []
    size = 0
    for ask in asks:
        own = len(ask.input) if isinstance(ask.input, str | bytes) else 0
        if chunk and (len(chunk) == most_rows or size + own > most_bytes):
            yield chunk
            chunk, size = [], 0
        chunk.append(ask)
        size += own
    if chunk:
        yield chunk


def _unless_passing(result: Any) -> Any:
    """An outage is no fault of the row's, so it stops the run instead of being written down."""
    if is_error(result) and result["code"] in (Overloaded.code, Unavailable.code):
        raise Unavailable(result["error"])
    return result


def _files(checkpoint: Checkpoint) -> str:
    folder = Path(checkpoint.location)
    if not folder.is_dir():  # The hub's cache names a snapshot by its commit.
        config = checkpoint.find_file("config.json") or checkpoint.file("adapter_config.json")
        return f"{checkpoint.location}@{config.parent.name}"
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.name.endswith(_MODEL_SUFFIXES)):
        with path.open("rb") as file:  # Samples, since weights can be hundreds of gigabytes.
            size = file.seek(0, 2)
            for start in range(0, size, max(MIB, size // 16)):
                file.seek(start)
                digest.update(f"{path.name} {size}".encode() + file.read(MIB))
    return digest.hexdigest()
