"""Asynchronous calls: the request goes into SageMaker's queue, and the reply appears in S3."""

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from carpool.errors import CarpoolError, SetupError, Unavailable
from carpool_deploy.aws.account import as_aws_error
from carpool_deploy.client.transports import as_runtime_error, error_from

INLINE_BYTES = 128_000
LOCAL_BUCKET = "carpool-local"
LONGEST_RUN_SECONDS = 3600

_LONGEST_POLL_SECONDS = 5


@dataclass(frozen=True)
class Ticket:
    """The S3 URLs at which a queued request's reply or failure will appear."""

    output: str
    failure: str | None


class Queue:
    """An asynchronous endpoint's queue, on SageMaker or on the local port."""

    def __init__(self, name: str, client: Callable[[str], Any], is_local: bool) -> None:
        self._name = name
        self._client = client
        self._is_local = is_local

    def submit(self, body: bytes, content_type: str) -> Ticket:
        payload = (
            {"Body": body} if len(body) <= INLINE_BYTES else {"InputLocation": self._put(body)}
        )
        with as_runtime_error():
            reply = self._client("sagemaker-runtime").invoke_endpoint_async(
                EndpointName=self._name,
                ContentType=content_type,
                InvocationTimeoutSeconds=LONGEST_RUN_SECONDS,
                **payload,
            )
        return Ticket(reply["OutputLocation"], reply.get("FailureLocation"))

    def collect(self, ticket: Ticket, deadline: float) -> bytes:
        pause = 0.05
        while (reply := self._get(ticket.output)) is None:
            if ticket.failure and (failure := self._get(ticket.failure)) is not None:
                raise error_from(_status_in(failure), failure)
            if time.monotonic() > deadline:
                raise Unavailable(f"there is no reply yet; it will appear at {ticket.output}")
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
        return reply

    def _put(self, body: bytes) -> str:
        """Uploads a body beside the endpoint's outputs, where its role can read it."""
        with as_aws_error("uploading the request"):
            folder, encryption = f"s3://{LOCAL_BUCKET}", {}
            if not self._is_local:
                endpoint = self._client("sagemaker").describe_endpoint(EndpointName=self._name)
                if not (config := endpoint.get("AsyncInferenceConfig", {}).get("OutputConfig")):
                    raise SetupError(f"{self._name} is not an asynchronous endpoint")
                folder = config["S3OutputPath"].rstrip("/").removesuffix("/outputs")
                if key := config.get("KmsKeyId"):
                    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key}
            url = f"{folder}/inputs/{uuid.uuid4()}"
            s3, address = self._locate(url)
            s3.put_object(**address, Body=body, **encryption)
        return url

    def _get(self, url: str) -> bytes | None:
        with as_aws_error(f"reading {url}"):
            s3, address = self._locate(url)
            try:
                return bytes(s3.get_object(**address)["Body"].read())
            except ClientError as error:
                if error.response["Error"].get("Code") != "NoSuchKey":
                    raise
                return None

    def _locate(self, url: str) -> tuple[Any, dict[str, str]]:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        service = "local-s3" if self._is_local and bucket == LOCAL_BUCKET else "s3"
        return self._client(service), {"Bucket": bucket, "Key": key}


def _status_in(failure: bytes) -> int:
    try:
        return int(json.loads(failure)["code"])
    except (ValueError, KeyError, TypeError):
        return CarpoolError.code
