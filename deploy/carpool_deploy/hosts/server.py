"""Opens the local port, runs a backend behind it, and shuts both down on a signal."""

import asyncio
import logging
import signal
import socket
import threading
from contextlib import closing

import uvicorn

from carpool.errors import SetupError
from carpool_deploy.hosts.backend import Backend
from carpool_deploy.hosts.routes import build_app

log = logging.getLogger(__name__)

# SageMaker and Kubernetes follow SIGTERM with SIGKILL after 30 s. A person wants it sooner.
_DRAIN_SECONDS = {signal.SIGTERM: 25, signal.SIGHUP: 1, signal.SIGINT: 1}
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096


def serve(backend: Backend, host: str, port: int, async_bucket: str | None = None) -> None:
    config = uvicorn.Config(
        build_app(backend, async_bucket),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    http = uvicorn.Server(config)
    listener = _listen(host, port)
    is_loading = True

    async def run_http() -> None:
        await http.serve([listener])
        await backend.disconnect()

    def stop(number: int, frame: object) -> None:
        http.force_exit = http.should_exit  # A second signal does not wait.
        config.timeout_graceful_shutdown = _DRAIN_SECONDS[signal.Signals(number)]
        http.should_exit = True
        if is_loading and not http.force_exit:
            raise KeyboardInterrupt

    thread = threading.Thread(target=lambda: asyncio.run(run_http()), name="http", daemon=True)
    for number in _DRAIN_SECONDS:
        signal.signal(number, stop)
    logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
    thread.start()  # Until the model has loaded, every route answers 503.
    with closing(backend):
        try:
            backend.start()
            is_loading = False
            shown = f"[{host}]" if ":" in host else host
            url = f"http://{shown}:{listener.getsockname()[1]}"
            log.info("Serving %s (%s) at %s", backend.settings.model_name, backend.name, url)
            backend.run(keep_going=thread.is_alive)
        finally:
            is_loading = False
            http.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host"
        ) from None
    # Connections inherit this. Without it, each small write waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn logs a traceback for each request that a shutdown cuts off."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
