"""Measures work by counting, since time means nothing on a shared machine."""

import sys


def lines_run(function):
    """Returns the lines of Python that a call runs on this thread."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count
