"""`carpool logs`: reads a container's log from CloudWatch."""

import time
from collections.abc import Iterator
from typing import Any

from carpool_deploy.aws.account import Account, AwsError, Json
from carpool_deploy.aws.names import check_name
from carpool_deploy.bundles.secret_scanner import redacted
from carpool_deploy.terminal import escape_control_chars, say

_RECENT_STREAMS = 4
_FOLLOW_SECONDS = 5
_LATE_EVENT_MS = 60_000


def logs(
    name: str, lines: int = 100, *, region: str | None = None, session: Any = None
) -> list[str]:
    return endpoint_log_lines(Account(region, session), name, lines)


def endpoint_log_lines(account: Account, name: str, count: int) -> list[str]:
    return last_lines(account, _group(name), count, orderBy="LastEventTime", descending=True)


def last_lines(account: Account, group: str, count: int, **selection: object) -> list[str]:
    """The last lines of the log streams that `selection` picks, merged by time."""
    request = {"logGroupName": group, "limit": _RECENT_STREAMS, **selection}
    streams = account.find("logs", "describe_log_streams", **request) or {"logStreams": []}
    events: list[Json] = []
    for stream in streams["logStreams"]:
        events += account.call(
            "logs",
            "get_log_events",
            logGroupName=group,
            logStreamName=stream["logStreamName"],
            limit=count,
            startFromHead=False,
        )["events"]
    events.sort(key=lambda event: event["timestamp"])
    return [_line(event) for event in events[-count:]]


def say_last_lines(lines: list[str]) -> None:
    say("\n  ".join(["The container's last log lines:", *(lines or ["(none)"])]))


def follow(account: Account, name: str) -> Iterator[str]:
    """Yields new lines for ever. Instances deliver late, so each poll overlaps the last."""
    return _lines_since(account, name, began=int(time.time() * 1000))


def _lines_since(account: Account, name: str, began: int) -> Iterator[str]:
    seen: dict[str, int] = {}
    while True:
        since = max(began, max(seen.values(), default=0) - _LATE_EVENT_MS)
        seen = {key: moment for key, moment in seen.items() if moment >= since}
        account.pause(_FOLLOW_SECONDS)
        try:
            request = {"logGroupName": _group(name), "startTime": since}
            events = account.listed("logs", "filter_log_events", "events", **request)
        except AwsError as error:
            if error.is_missing:  # No container has started yet.
                continue
            raise
        for event in events:
            if event["eventId"] not in seen:
                seen[event["eventId"]] = event["timestamp"]
                yield _line(event)


def _group(name: str) -> str:
    check_name(name)
    return f"/aws/sagemaker/Endpoints/{name}"


def _line(event: Json) -> str:
    return escape_control_chars(redacted(event["message"].rstrip()))
