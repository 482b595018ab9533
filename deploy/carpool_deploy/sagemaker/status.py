"""`carpool status`: the state of an endpoint, or of all that Carpool created."""

from typing import Any

from carpool.errors import SetupError
from carpool_deploy.aws.account import Account, Json
from carpool_deploy.sagemaker.deployment import OWNER_TAG
from carpool_deploy.sagemaker.resources import CONFIG, MODEL, Resources, data_url
from carpool_deploy.sagemaker.scaling import Scaling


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
    """The status of each endpoint that Carpool created, by its name."""
    found = {}
    for endpoint in account.listed("sagemaker", "list_endpoints", "Endpoints"):
        tags = account.listed("sagemaker", "list_tags", "Tags", ResourceArn=endpoint["EndpointArn"])
        if any(tag["Key"] == OWNER_TAG for tag in tags):
            found[endpoint["EndpointName"]] = endpoint["EndpointStatus"]
    return found
