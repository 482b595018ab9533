"""`carpool serve` as a child process, for scripts and notebooks."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from typing import IO, Any, Self

from carpool.errors import SetupError
from carpool_deploy.api_key import key_headers


class LocalServer:
    """A `carpool serve` on a free port, which is ready once it has been made.

    It takes the command's arguments. Its log goes to `output`, a file or a descriptor, if given.
    """

    def __init__(self, *arguments: str, output: int | IO[Any] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "carpool_deploy", "serve", f"--port={port}", *arguments]
        self._process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not self._is_up():
                if self._process.poll() is not None:
                    raise SetupError("the server did not start; its log has the cause")
                time.sleep(0.2)
        except BaseException:
            self.stop()
            raise

    def get(self, path: str) -> Any:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self.url + path, headers=key_headers())
        with without_proxy.open(request, timeout=10) as reply:
            return json.load(reply)

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _is_up(self) -> bool:
        try:
            return bool(self.get("/ping"))
        except OSError:
            return False
