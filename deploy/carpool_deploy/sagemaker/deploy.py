"""`carpool deploy`: brings an endpoint to the state asked for, from wherever it is."""

from contextlib import suppress
from typing import Any

from carpool.errors import CarpoolError, SetupError
from carpool_deploy.aws.account import Account, AwsError, Json
from carpool_deploy.aws.dry_run import DryRun
from carpool_deploy.client.client import Client
from carpool_deploy.sagemaker.create_requests import plan_config, plan_model
from carpool_deploy.sagemaker.deployment import Deployment
from carpool_deploy.sagemaker.logs import endpoint_log_lines, say_last_lines
from carpool_deploy.sagemaker.resources import CONFIG, MODEL, Resources, data_url
from carpool_deploy.sagemaker.scaling import Scaling
from carpool_deploy.sagemaker.smoke import smoke_call
from carpool_deploy.terminal import say

_LOG_LINES = 30
_CONFIG_RETRIES = 6


def deploy(
    name: str,
    *,
    region: str | None = None,
    session: Any = None,
    dry_run: bool = False,
    **options: Any,
) -> Client:
    """Creates or updates the endpoint. `options` are the fields of `Deployment`."""
    asked = Deployment(name=name, **options)
    account = DryRun(region) if dry_run else Account(region, session)
    client = Client(name, region=account.region, session=session)
    Rollout(account, asked, client).run()
    return client


class Rollout:
    """One attempt to bring an endpoint to the state that a `Deployment` describes.

    Every step first looks at what exists, so running again is always safe.
    """

    def __init__(self, account: Account, asked: Deployment, client: Client) -> None:
        self._account, self._asked, self._client = account, asked, client
        self._resources = Resources(account, asked.name)
        self._scaling = Scaling(account, asked.name)
        self._model = plan_model(account, asked)
        self._config = plan_config(asked, self._model)
        self._config_name = self._config["EndpointConfigName"]
        self._has_launched = False

    def run(self) -> None:
        endpoint = self._resources.own_endpoint()
        try:
            self._converge(endpoint)
        except (CarpoolError, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt):
                say("Interrupted. SageMaker goes on by itself; run the same command to continue.")
            elif self._has_launched:
                with suppress(CarpoolError):
                    lines = endpoint_log_lines(self._account, self._asked.name, _LOG_LINES)
                    say_last_lines(lines)
            say(self._describe_costs())
            raise

    def _converge(self, found: Json | None) -> None:
        name = self._asked.name
        endpoint = self._resources.settled(found)
        # SageMaker can only delete a failed endpoint, and cannot update it.
        if endpoint and endpoint["EndpointStatus"] == "Failed":
            self._resources.delete_endpoint()
            endpoint = None
        is_current = endpoint and self._is_serving_ours(endpoint)
        if not is_current:
            self._model.storage.put(self._model.contents, self._model.as_prefix)
            self._resources.ensure(MODEL, self._model.request)
            self._resources.ensure(CONFIG, self._config)
            if endpoint:
                self._update(endpoint)
            else:
                self._create()
        self._scaling.apply(self._asked)
        if is_current and endpoint == found:
            say(f"{name} already serves this bundle.")
        else:
            smoke_call(self._account, self._client, self._model.task, self._asked.asynchronous)
        self._remove_earlier_versions()
        if not isinstance(self._account, DryRun):
            flag = " --async" if self._asked.asynchronous else ""
            say(f"Try: carpool invoke --endpoint {name}{flag} --region {self._account.region}")

    def _create(self) -> None:
        say(f"Creating the endpoint {self._asked.name}; this takes several minutes")
        self._launch("create_endpoint", Tags=self._asked.aws_tags)

    def _update(self, endpoint: Json) -> None:
        old = self._resources.describe(CONFIG, endpoint["EndpointConfigName"]) or {}
        if old and ("AsyncInferenceConfig" in old) != self._asked.asynchronous:
            raise SetupError("an endpoint cannot change to or from --async; choose another name")
        types = [variant["InstanceType"] for variant in old.get("ProductionVariants", [])]
        # SageMaker refuses a new instance type while the variant is registered for scaling.
        was_removed = types != [self._asked.instance_type] and self._scaling.remove()
        keeps_count = bool(self._asked.scaling) and not (was_removed or self._asked.asynchronous)
        say(f"Updating {self._asked.name}; the old version serves until the new one is healthy")
        try:
            self._launch("update_endpoint", RetainAllVariantProperties=keeps_count)
        except CarpoolError:
            if was_removed:
                with suppress(CarpoolError):
                    self._scaling.apply(self._asked)
            raise
        arn = endpoint["EndpointArn"]
        if any(tag not in self._resources.tags(arn) for tag in self._asked.aws_tags):
            self._account.call("sagemaker", "add_tags", ResourceArn=arn, Tags=self._asked.aws_tags)

    def _launch(self, operation: str, **options: object) -> None:
        request = {"EndpointName": self._asked.name, "EndpointConfigName": self._config_name}
        for attempt in range(_CONFIG_RETRIES + 1):
            try:
                self._account.call("sagemaker", operation, **request, **options)
                break
            except AwsError as error:  # A new config can take a moment to be seen.
                if not error.is_missing or attempt == _CONFIG_RETRIES:
                    raise
                self._account.pause(2**attempt)
        self._has_launched = True
        endpoint = self._resources.settled(self._resources.endpoint())
        if not endpoint:
            raise SetupError(f"somebody deleted {self._asked.name} meanwhile")
        if not self._is_serving_ours(endpoint):
            status, reason = endpoint["EndpointStatus"], endpoint.get("FailureReason")
            what = f"{self._asked.name} is {status}"
            if status == "InService":
                what = f"the update was rolled back to {endpoint['EndpointConfigName']}"
            raise SetupError(f"{what}: {reason or 'SageMaker gave no reason; see the log lines'}")

    def _is_serving_ours(self, endpoint: Json) -> bool:
        state = endpoint["EndpointStatus"], endpoint["EndpointConfigName"]
        return state == ("InService", self._config_name)

    def _remove_earlier_versions(self) -> None:
        current = self._config_name, self._model.request["ModelName"]
        for kind in (CONFIG, MODEL):
            for name in self._resources.names(kind):
                if name not in current:
                    self._resources.delete(kind, name)
        self._model.storage.remove(keep_url=data_url(self._model.request))

    def _describe_costs(self) -> str:
        name, storage = self._asked.name, self._model.storage
        try:
            endpoint = self._resources.endpoint()
            is_billed = endpoint and endpoint["EndpointStatus"] != "Failed"
            costs = [f"the instances of {name}"] if is_billed else []
        except CarpoolError:
            costs = [f"the instances of {name}, if it exists"]
        with suppress(CarpoolError):
            if storage.keys():
                costs.append(f"the files in {storage.url}")
        if not costs:
            return "Nothing costs money."
        bucket = f" --bucket {storage.bucket}" if self._asked.bucket else ""
        command = f"carpool delete {name} --region {self._account.region}{bucket}"
        return f"Still costing money: {' and '.join(costs)}. To stop that: {command}"
