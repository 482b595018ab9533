"""One launch of the ranks: their processes, and the sockets that they wait on."""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from carpool.platform import imports
from carpool.platform.child_processes import die_with_parent

# Once one rank has failed, the others get this long to finish or to fail too.
_GRACE_SECONDS = 3
_MPI_PREFIXES = ("OMPI_", "PMIX_", "PMI_")

_PYTHON = (sys.executable, "-P", "-m", imports.__name__)


class RanksBroken(Exception):
    """The ranks are no longer in step. `__cause__` is a rank's own error, if there was one."""


class RankProcesses:
    """The child processes of one launch, each with a socket to this one."""

    def __init__(self, degree: int, threads: int, send_timeout: float) -> None:
        """The ranks die with the thread that calls this."""
        self._links: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(degree):
            ours, theirs = socket.socketpair()
            # A stopped rank reads nothing, and a large plan would wait for it for ever.
            limit = struct.pack("ll", max(1, round(send_timeout)), 0)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            with theirs:
                process = subprocess.Popen(
                    [*_PYTHON, f"{__package__}.worker", str(theirs.fileno())],
                    env=_environment(rank, degree, threads),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the parent, which lets work finish.
                    preexec_fn=die_with_parent(signal.SIGKILL),
                )
            self._processes.append(process)
            self._links.append(Connection(ours.detach()))

    def exchange(self, messages: Sequence[object], timeout: float | None) -> list[Any]:
        """Each rank's answer to its message. An answer may be an exception."""
        deadline = time.monotonic() + timeout if timeout else None
        for rank, (link, message) in enumerate(zip(self._links, messages, strict=True)):
            try:
                link.send(message)
            except OSError:
                raise RanksBroken(f"rank {rank} has died or stopped") from None
        answers: dict[int, Any] = {}
        failure: BaseException | None = None
        while pending := [link for rank, link in enumerate(self._links) if rank not in answers]:
            ready = wait(pending, deadline and max(0, deadline - time.monotonic()))
            if not ready and failure:
                raise RanksBroken(f"one rank raised {type(failure).__name__}") from failure
            if not ready:
                raise RanksBroken(f"the ranks took over {timeout:g} s (rank_timeout)")
            for rank, link in enumerate(self._links):
                if link not in ready:
                    continue
                try:
                    answers[rank] = link.recv()
                except (EOFError, OSError):
                    raise RanksBroken(f"rank {rank} has died") from failure
                if isinstance(answers[rank], BaseException) and not failure:
                    failure, deadline = answers[rank], time.monotonic() + _GRACE_SECONDS
        return [answers[rank] for rank in sorted(answers)]

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def _environment(rank: int, degree: int, threads: int) -> dict[str, str]:
    # Under DJL's MPI mode, a rank must not take its parent's place in that world for its own.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_MPI_PREFIXES)}
    search_path = [str(Path(imports.__file__).parents[2]), os.environ.get("PYTHONPATH")]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "RANK": str(rank),
        "WORLD_SIZE": str(degree),
        "LOCAL_SIZE": str(degree),
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
