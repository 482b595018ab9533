"""`carpool status` and `carpool logs`."""

import time
from collections.abc import Iterator
from typing import Any

from carpool.errors import SetupError
from carpool_deploy.aws.account import Account, AwsError, Json
from carpool_deploy.aws.names import check_name
from carpool_deploy.bundles.secret_scanner import redacted
from carpool_deploy.sagemaker.deployment import OWNER_TAG
from carpool_deploy.sagemaker.resources import CONFIG, MODEL, Resources, data_url
from carpool_deploy.sagemaker.scaling import Scaling
from carpool_deploy.terminal import escape_control_chars, say

_RECENT_STREAMS = 4
_FOLLOW_SECONDS = 5
_LATE_EVENT_MS = 60_000


def status(name: str, *, region: str | None = None, session: Any = None) -> Json:
    account = Account(region, session)
    resources = Resources(account, name)
    if not (endpoint := resources.endpoint()):
        raise SetupError(f"there is no endpoint {name} in {account.region}; check --region")
    config = resources.describe(CONFIG, endpoint["EndpointConfigName"]) or {}
    variant = config.get("ProductionVariants", [{}])[0]
    running = (endpoint.get("ProductionVariants") or [{}])[0]
    is_ours = resources.owns(endpoint["EndpointArn"])
    model = resources.describe(MODEL, variant["ModelName"]) if is_ours and variant else None
    return {
        "name": name,
        "region": account.region,
        "status": endpoint["EndpointStatus"],
        "failure_reason": endpoint.get("FailureReason"),
        "created_by_carpool": is_ours,
        "instance_type": variant.get("InstanceType"),
        "instances": running.get("CurrentInstanceCount", 0),
        "scaling": Scaling(account, name).bounds(),
        "asynchronous": bool(config.get("AsyncInferenceConfig")),
        "config": endpoint["EndpointConfigName"],
        "image": model and model["PrimaryContainer"]["Image"],
        "bundle": model and data_url(model),
    }


def own_endpoints(account: Account) -> dict[str, str]:
    """Each one's status, by name."""
    found = {}
    for endpoint in account.listed("sagemaker", "list_endpoints", "Endpoints"):
        tags = account.listed("sagemaker", "list_tags", "Tags", ResourceArn=endpoint["EndpointArn"])
        if any(tag["Key"] == OWNER_TAG for tag in tags):
            found[endpoint["EndpointName"]] = endpoint["EndpointStatus"]
    return found


def logs(
    name: str, lines: int = 100, *, region: str | None = None, session: Any = None
) -> list[str]:
    return endpoint_log_lines(Account(region, session), name, lines)


def endpoint_log_lines(account: Account, name: str, count: int) -> list[str]:
    return last_lines(account, _group(name), count, orderBy="LastEventTime", descending=True)


def last_lines(account: Account, group: str, count: int, **choice: object) -> list[str]:
    """Of the streams that `choice` selects, merged by time."""
    request = {"logGroupName": group, "limit": _RECENT_STREAMS, **choice}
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
    return [_line(event) for event in sorted(events, key=lambda e: e["timestamp"])[-count:]]


def say_last_lines(lines: list[str]) -> None:
    say("\n  ".join(["The container's last log lines:", *(lines or ["(none)"])]))


def follow(account: Account, name: str) -> Iterator[str]:
    """New lines, without end. Instances deliver late, so each look overlaps the last."""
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
