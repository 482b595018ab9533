"""Finds, awaits and removes the SageMaker resources that carry one name's tag."""

from typing import NamedTuple

from carpool.errors import SetupError
from carpool_deploy.aws.account import Account, Json
from carpool_deploy.aws.names import check_name, name_prefix
from carpool_deploy.sagemaker.deployment import OWNER_TAG
from carpool_deploy.terminal import say

POLL_SECONDS = 15

_TRANSITIONAL_STATUSES = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_POLLS_PER_REPORT = 4


class Kind(NamedTuple):
    """A kind of SageMaker resource, as boto3 spells it in method names and in keys."""

    api_name: str
    key: str


CONFIG = Kind("endpoint_config", "EndpointConfig")
MODEL = Kind("model", "Model")


class Resources:
    """The endpoint, endpoint configs and models that belong to one deployment's name."""

    def __init__(self, account: Account, name: str) -> None:
        check_name(name)
        self.account = account
        self.name = name

    def endpoint(self) -> Json | None:
        return self.account.find("sagemaker", "describe_endpoint", EndpointName=self.name)

    def own_endpoint(self) -> Json | None:
        endpoint = self.endpoint()
        if endpoint and not self.owns(endpoint["EndpointArn"]):
            raise SetupError(
                f"the endpoint {self.name} was not created by Carpool, so it is left alone"
            )
        return endpoint

    def settled(self, endpoint: Json | None) -> Json | None:
        """Waits until the endpoint has stopped changing.

        boto3's waiter would take a rollback for a success, and keep waiting after a failed one.
        """
        polls = 0
        while endpoint and (status := endpoint["EndpointStatus"]) in _TRANSITIONAL_STATUSES:
            if polls % _POLLS_PER_REPORT == 0:
                say(f"{self.name}: {status} ({polls * POLL_SECONDS // 60} min)")
            self.account.pause(POLL_SECONDS)
            endpoint = self.endpoint()
            polls += 1
        return endpoint

    def delete_endpoint(self) -> None:
        say(f"Deleting the endpoint {self.name}")
        self.account.find("sagemaker", "delete_endpoint", EndpointName=self.name)
        if left := self.settled(self.endpoint()):
            reason = left.get("FailureReason") or left["EndpointStatus"]
            raise SetupError(f"the endpoint {self.name} could not be deleted: {reason}")

    def describe(self, kind: Kind, name: str) -> Json | None:
        return self.account.find(
            "sagemaker", f"describe_{kind.api_name}", **{f"{kind.key}Name": name}
        )

    def ensure(self, kind: Kind, request: Json) -> None:
        name = request[f"{kind.key}Name"]
        if not self.describe(kind, name):
            say(f"Creating the {_display_name(kind)} {name}")
            self.account.call("sagemaker", f"create_{kind.api_name}", **request)

    def names(self, kind: Kind) -> list[str]:
        prefix = name_prefix(self.name)
        listed = self.account.listed(
            "sagemaker", f"list_{kind.api_name}s", f"{kind.key}s", NameContains=prefix
        )
        return [
            item[f"{kind.key}Name"]
            for item in listed
            if item[f"{kind.key}Name"].startswith(prefix) and self.owns(item[f"{kind.key}Arn"])
        ]

    def delete(self, kind: Kind, name: str) -> None:
        say(f"Deleting the {_display_name(kind)} {name}")
        self.account.find("sagemaker", f"delete_{kind.api_name}", **{f"{kind.key}Name": name})

    def tags(self, arn: str) -> list[Json]:
        return self.account.listed("sagemaker", "list_tags", "Tags", ResourceArn=arn)

    def owns(self, arn: str) -> bool:
        return {"Key": OWNER_TAG, "Value": self.name} in self.tags(arn)


def data_url(model: Json) -> str:
    container = model["PrimaryContainer"]
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    return str(container.get("ModelDataUrl") or source["S3Uri"])


def _display_name(kind: Kind) -> str:
    return kind.api_name.replace("_", " ")
