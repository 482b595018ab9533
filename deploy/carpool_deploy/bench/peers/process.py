"""A peer as the benchmark sees it: started when needed, and stopped if it takes too long."""

import json
import math
import select
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from carpool.errors import SetupError
from carpool.platform.child_processes import die_with_parent
from carpool_deploy.bench.workloads import Item


@dataclass
class Peer:
    python: Path
    folder: Path
    engine: str
    precision: str
    _process: subprocess.Popen[str] | None = None

    @property
    def name(self) -> str:
        return f"{self.engine} {self.precision}"

    def generate(self, items: list[Item], seconds: float = math.inf) -> list[list[int]]:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        print(json.dumps(items), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], min(seconds, 3600))[0]:
            self.stop()
            raise TimeoutError
        if not (line := process.stdout.readline()):
            process.wait()  # For the rest of its traceback
            raise SetupError(f"{self.name} has failed; its reason is above")
        answers: list[list[int]] = json.loads(line)
        return answers

    def stop(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None

    def _start(self) -> subprocess.Popen[str]:
        module = "carpool_deploy.bench.peers.engines"
        return subprocess.Popen(
            [self.python, "-m", module, self.folder, self.engine, self.precision],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=die_with_parent(signal.SIGKILL),
        )
