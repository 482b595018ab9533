"""One launch of the ranks: their processes, and the sockets that they wait on."""

import pickle
import signal
import subprocess
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from carpool.distributed.messages import Report
from carpool.platform import imports
from carpool.platform.child_processes import LOOPBACK_INTERFACES, die_with_parent, start_module

# Once one rank has failed, the others get this long to finish or to fail too.
_GRACE_SECONDS = 3


class RanksBroken(Exception):
    """The ranks are no longer in step. `__cause__` is a rank's own error, if there was one."""


class RankProcesses:
    """The child processes of one launch, each with a socket to this one."""

    def __init__(self, degree: int, threads: int, send_timeout: float) -> None:
        """The ranks die with the thread that calls this."""
        self._links: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(degree):
            process, link = start_module(
                imports.__name__,
                _variables(rank, degree, threads),
                send_timeout,
                f"{__package__}.worker",
                preexec_fn=die_with_parent(signal.SIGKILL),
            )
            self._processes.append(process)
            self._links.append(link)

    def send(self, messages: Sequence[object]) -> None:
        """Gives each rank its message. One that several ranks get is pickled once."""
        pickled = {key: pickle.dumps(m) for key, m in {id(m): m for m in messages}.items()}
        for rank, (link, message) in enumerate(zip(self._links, messages, strict=True)):
            try:
                link.send_bytes(pickled[id(message)])
            except OSError:
                raise RanksBroken(f"rank {rank} has died or stopped") from None

    def receive(self, timeout: float, setting: str) -> list[Any]:
        """Returns each rank's answer, which may be an exception."""
        deadline = time.monotonic() + timeout
        answers: dict[int, Any] = {}
        failure: BaseException | None = None
        while pending := [link for rank, link in enumerate(self._links) if rank not in answers]:
            ready = wait(pending, max(0, deadline - time.monotonic()))
            if not ready and failure:
                raise RanksBroken(f"one rank raised {type(failure).__name__}") from failure
            if not ready:
                raise RanksBroken(f"the ranks took over {timeout:g} s ({setting})")
            for rank, link in enumerate(self._links):
                if link not in ready:
                    continue
                try:
                    answers[rank] = link.recv()
                except (EOFError, OSError):
                    raise RanksBroken(f"rank {rank} has died") from failure
                if not failure and (failure := first_failure([answers[rank]])):
                    deadline = time.monotonic() + _GRACE_SECONDS
        return [answers[rank] for rank in sorted(answers)]

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def first_failure(answers: list[Any]) -> BaseException | None:
    errors = (answer.error if isinstance(answer, Report) else answer for answer in answers)
    return next((error for error in errors if isinstance(error, BaseException)), None)


def _variables(rank: int, degree: int, threads: int) -> dict[str, str]:
    return LOOPBACK_INTERFACES | {
        "RANK": str(rank),
        "WORLD_SIZE": str(degree),
        "LOCAL_SIZE": str(degree),
        "OMP_NUM_THREADS": str(threads),
    }
