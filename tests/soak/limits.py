"""Sends requests at the documented limits, one at a time, and watches what each costs the rest."""

import json
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import psutil

from soak.limit_cases import KV_CACHE_MB
from support.servers import start, wait_until

HOSTS = ("embedded", "djl-rolling")
MB = 1_000_000
MAX_WAIT_SECONDS = 0.5
MAX_EXIT_SECONDS = 25
REPLY_SECONDS = 10
"""How long a case is watched. A request may take longer, so long as it holds nobody up."""
SIGTERM_AFTER_SECONDS = 0.5
HANG_UP_AFTER_SECONDS = 3
"""The server would rightly spend its whole drain on a long request whose caller stayed."""


@dataclass
class Report:
    """What one case cost. `status` is `None` if its reply had not ended in time."""

    name: str
    body_bytes: int
    may_refuse: bool
    status: int | None
    reply_start: bytes
    wait_seconds: float
    growth_bytes: int
    exit_seconds: float | None = None

    @property
    def misses(self):
        found = []
        if self.wait_seconds >= MAX_WAIT_SECONDS:
            found.append(f"the bystander waited over {MAX_WAIT_SECONDS} s")
        if self.growth_bytes >= 300 * MB + 4 * self.body_bytes:
            found.append("memory grew by over 300 MB plus four times the body")
        if self.exit_seconds and self.exit_seconds > MAX_EXIT_SECONDS:
            found.append(f"the server outlived SIGTERM by {MAX_EXIT_SECONDS} s")
        is_fair_refusal = self.may_refuse and self.status in (400, 413)
        if self.status not in (200, None) and not is_fair_refusal:
            found.append(f"the reply was {self.reply_start.decode(errors='replace')}")
        return found

    def __str__(self):
        line = (
            f"{self.name:<38} {self.body_bytes / MB:5.1f} MB body  {self.status or 'open':>4}  "
            f"wait {self.wait_seconds:5.2f} s  memory {self.growth_bytes / MB:+5.0f} MB"
        )
        if self.exit_seconds:
            line += f"  exit {self.exit_seconds:.1f} s"
        return "  MISSED: ".join([line, *self.misses])


def search(host, suite, names, ends_at):
    """Yields a report for each named case, until the time is up.

    Starting a server takes seconds, so SIGTERM is tried only where a new one is needed: after a
    case that misses a target, is still open or leaves memory behind, and after the last case.
    """
    with tempfile.TemporaryDirectory() as folder:
        suite.save_model(folder)
        remaining = list(names)
        while remaining and time.monotonic() < ends_at:
            with closing(Trial(host, folder, suite.bystander)) as trial:
                while trial.is_running:
                    name = remaining.pop(0)
                    case = suite.cases[name]()
                    report = trial.measure(name, case)
                    is_last = not remaining or time.monotonic() >= ends_at
                    if is_last or report.misses or not report.status or trial.is_bloated:
                        report.exit_seconds = trial.terminate_during(case)
                    yield report


class Trial:
    """A server with a bystander on it."""

    def __init__(self, host, model_id, bystander_body):
        self.is_running = True
        self.server = start(host, model_id, kv_cache_mb=KV_CACHE_MB)
        self._processes = [psutil.Process(self.server.process.pid)]
        with ExitStack() as on_failure:
            on_failure.callback(self.server.stop)
            self.server.wait_until_ready()
            self._processes += self.server.descendants()
            self.bystander = Bystander(self.server.url, bystander_body)
            on_failure.callback(self.bystander.leave)
            wait_until(lambda: self.bystander.num_lines > 20)
            on_failure.pop_all()
        self._bytes_at_start = self._resident_bytes()

    @property
    def is_bloated(self):
        """Memory that the allocator has kept would hide the next case's growth."""
        return self._resident_bytes() > self._bytes_at_start + 150 * MB

    def measure(self, name, case):
        before = peak = self._resident_bytes()
        self.bystander.reset()
        gives_up_at = time.monotonic() + REPLY_SECONDS
        with _calling(self.server.url, case) as caller:
            while caller.is_alive() and time.monotonic() < gives_up_at:
                caller.join(0.02)
                peak = max(peak, self._resident_bytes())
            status = caller.status
        time.sleep(0.05)  # Freeing a request can hold up a pass too.
        return Report(
            name=name,
            body_bytes=len(case.body),
            may_refuse=case.may_refuse,
            status=status,
            reply_start=caller.reply_start,
            wait_seconds=self.bystander.longest_wait,
            growth_bytes=peak - before,
        )

    def terminate_during(self, case):
        """Sends the case again, and gives the seconds from a SIGTERM to the server's exit."""
        self.is_running = False
        self.bystander.leave()
        with _calling(self.server.url, case) as caller:
            caller.join(SIGTERM_AFTER_SECONDS)
            signalled_at = time.monotonic()
            self.server.process.send_signal(signal.SIGTERM)
            caller.join(HANG_UP_AFTER_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            self.server.process.wait(signalled_at + MAX_EXIT_SECONDS + 0.1 - time.monotonic())
        return time.monotonic() - signalled_at

    def close(self):
        self.bystander.leave()
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.server.process.wait()

    def _resident_bytes(self):
        total = 0
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


class Bystander(threading.Thread):
    """A caller who repeats one small request, and times the waits between its replies' lines."""

    def __init__(self, url, body):
        super().__init__(daemon=True)
        self.num_lines = 0
        self._connection = HTTPConnection(urlsplit(url).netloc)
        self._body = json.dumps(body)
        self._has_left = False
        self.reset()
        self.start()

    @property
    def longest_wait(self):
        return max(self._longest_wait, time.monotonic() - self._last_line_at)

    def reset(self):
        self._last_line_at = time.monotonic()
        self._longest_wait = 0

    def leave(self):
        self._has_left = True
        _hang_up(self._connection)

    def run(self):
        """A refusal, an error line and a lost connection all count as waiting."""
        with closing(self._connection), suppress(OSError, HTTPException):
            while not self._has_left:
                self._connection.request("POST", "/invocations", self._body)
                reply = self._connection.getresponse()
                for line in reply:
                    if reply.status == 200 and b'"error"' not in line:
                        self._longest_wait = self.longest_wait
                        self._last_line_at = time.monotonic()
                        self.num_lines += 1
                reply.close()
                time.sleep(0.01)


class _Caller(threading.Thread):
    """The sender of one case. It keeps only the reply's status and first bytes."""

    def __init__(self, connection, case):
        super().__init__(daemon=True)
        self.status = None
        self.reply_start = b""
        self._connection = connection
        self._case = case

    def run(self):
        headers = {"Content-Type": self._case.content_type}
        try:
            self._connection.request("POST", "/invocations", self._case.body, headers)
            reply = self._connection.getresponse()
            self.reply_start = reply.read(200)
            while reply.read(MB):
                pass
            self.status = reply.status
        except (OSError, HTTPException) as error:
            self.reply_start = f"lost ({error!r})".encode()
            self.status = 599


@contextmanager
def _calling(url, case):
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        caller = _Caller(connection, case)
        caller.start()
        try:
            yield caller
        finally:
            _hang_up(connection)
            caller.join()


def _hang_up(connection):
    """Unlike `close`, this also wakes a thread that is reading from the connection."""
    if link := connection.sock:
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
