"""Calls on threads that nobody has to wait for.

The standard thread pool joins its threads at exit, so Ctrl-C would hang on a frozen server.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def in_background(function: Callable[[Argument], Result], argument: Argument) -> Future[Result]:
    future: Future[Result] = Future()

    def call() -> None:
        try:
            future.set_result(function(argument))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def map_in_background(
    function: Callable[[Argument], Result], arguments: Iterable[Argument], max_at_once: int
) -> list[Result]:
    futures: list[Future[Result]] = []
    running: set[Future[Result]] = set()
    for argument in arguments:
        if len(running) == max_at_once:
            running = wait(running, return_when=FIRST_COMPLETED).not_done
        futures.append(in_background(function, argument))
        running.add(futures[-1])
    return [future.result() for future in futures]
