"""Turns a deployment into SageMaker's requests. Nothing here changes the account."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from carpool.errors import SetupError
from carpool.platform.units import MIB
from carpool.settings import Settings
from carpool_deploy.aws import contract, images
from carpool_deploy.aws.account import Account, Json
from carpool_deploy.aws.dry_run import DryRun
from carpool_deploy.aws.names import name_prefix
from carpool_deploy.bundles.bundle import Bundle
from carpool_deploy.bundles.contents import Contents, gather, task_of
from carpool_deploy.bundles.properties import LONG_TIMEOUT_SECONDS, jvm_pool_flag
from carpool_deploy.bundles.requirements import on_endpoint
from carpool_deploy.planning.fit import fit, has_gpus
from carpool_deploy.sagemaker.deployment import VARIANT, Deployment
from carpool_deploy.sagemaker.storage import Storage
from carpool_deploy.terminal import say


@dataclass(frozen=True)
class ModelPlan:
    """A SageMaker model that is yet to be created: its files, their place, and the request."""

    task: str
    contents: Contents
    storage: Storage
    as_prefix: bool
    request: Json


def plan_model(account: Account, asked: Deployment, archive_only: bool = False) -> ModelPlan:
    bundle = Bundle.open(Path(asked.bundle) if asked.bundle else None)
    named = {"model_id": str(asked.model_id)} if asked.model_id else {}
    settings = bundle.settings({**asked.settings, **named})
    image = images.image_uri(account.region, asked.image)
    role = account.role_arn(asked.role)
    storage = Storage(account, asked.name, asked.bucket, asked.kms_key)
    with_weights = asked.stage_weights or asked.network_isolation
    if isinstance(account, DryRun) and settings.model_id.startswith("s3://"):
        say("A dry run does not read S3, so the model's fit is unchecked.")
        task, with_weights = settings.task, False
    else:
        task = task_of(settings)
        settings = _fitted(settings, task, asked, bundle)
    contents = gather(bundle, settings, task, asked.mode, with_weights, asked.network_isolation)
    as_prefix = contents.has_weights and not archive_only
    container: Json = {"Image": image, "Environment": _environment(contents, settings, asked)}
    url = storage.url_of(contents, as_prefix)
    if as_prefix:
        source = {"S3Uri": url, "S3DataType": "S3Prefix", "CompressionType": "None"}
        container["ModelDataSource"] = {"S3DataSource": source}
    else:
        container["ModelDataUrl"] = url
    request: Json = {"ExecutionRoleArn": role, "PrimaryContainer": container}
    if asked.subnets:
        groups = sorted(asked.security_groups)
        request["VpcConfig"] = {"Subnets": sorted(asked.subnets), "SecurityGroupIds": groups}
    if asked.network_isolation:
        request["EnableNetworkIsolation"] = True
    request = _with_hashed_name("ModelName", asked, request)
    contract.check("sagemaker", "create_model", request)
    return ModelPlan(task, contents, storage, as_prefix, request)


def plan_config(asked: Deployment, model: ModelPlan) -> Json:
    fewest, most = asked.scaling or (asked.instances, asked.instances)
    variant: Json = {
        "VariantName": VARIANT,
        "ModelName": model.request["ModelName"],
        "InstanceType": asked.instance_type,
        "InitialInstanceCount": min(max(asked.instances, fewest), most),
        "ModelDataDownloadTimeoutInSeconds": LONG_TIMEOUT_SECONDS,
        "ContainerStartupHealthCheckTimeoutInSeconds": LONG_TIMEOUT_SECONDS // 2,
    }
    if has_gpus(asked.instance_type):
        variant["InferenceAmiVersion"] = images.ENDPOINT_AMI
    encryption = {"KmsKeyId": asked.kms_key} if asked.kms_key else {}
    request: Json = {"ProductionVariants": [variant], **encryption}
    if asked.asynchronous:
        results = model.storage.results_url
        paths = {"S3OutputPath": f"{results}outputs/", "S3FailurePath": f"{results}failures/"}
        request["AsyncInferenceConfig"] = {
            "OutputConfig": paths | encryption,
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": asked.target_concurrency},
        }
    else:
        variant["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
    request = _with_hashed_name("EndpointConfigName", asked, request)
    contract.check("sagemaker", "create_endpoint_config", request)
    return request


def server_environment(properties: dict[str, str]) -> dict[str, str]:
    """What the LMI image needs besides the bundle, wherever it runs."""
    return {
        "SAGEMAKER_MODEL_SERVER_VMARGS": jvm_pool_flag(properties),
        # The image would serve management, which can load code, on the inference port.
        "SERVING_MANAGEMENT_ADDRESS": "unix:/tmp/djl-management.sock",
        "SERVING_CHUNKED_READ_TIMEOUT": str(LONG_TIMEOUT_SECONDS),
        # Without these two, a server that has lost its worker stays up and may answer /ping.
        "SERVING_FAIL_FAST": "true",
        "SAGEMAKER_HEALTH_CHECK_OVERRIDE": "true",
        "OPT_OUT_TRACKING": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _environment(contents: Contents, settings: Settings, asked: Deployment) -> dict[str, str]:
    environment = server_environment(contents.properties)
    environment["SERVING_MAX_REQUEST_SIZE"] = str(settings.max_body_mb * MIB)
    if asked.network_isolation:
        environment |= {"DJL_OFFLINE": "true", "HF_HUB_OFFLINE": "1"}
    if asked.send_token:
        from huggingface_hub import get_token

        if not (token := get_token()):
            raise SetupError("--send-token found no token; set HF_TOKEN or run hf auth login")
        environment["HF_TOKEN"] = token
    elif not contents.has_weights and _is_gated(settings.model_id):
        raise SetupError(
            f"{settings.model_id} is gated or private, so the endpoint could not download it; "
            "add --stage-weights, or --send-token"
        )
    return environment


def _is_gated(model_id: str) -> bool:
    from huggingface_hub import get_hf_file_metadata, get_token, hf_hub_url

    # With no token here, the model's config has already been read without one.
    if model_id.startswith("s3://") or not get_token():
        return False
    try:
        get_hf_file_metadata(hf_hub_url(model_id, "config.json"), token=False)
    except Exception as error:
        return getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
    return False


def _fitted(settings: Settings, task: str, asked: Deployment, bundle: Bundle) -> Settings:
    key = "tensor_parallel_degree"
    is_stated = key in asked.settings or f"option.{key}" in bundle.properties
    stated = settings.tensor_parallel_degree if is_stated or key in settings.changed() else None
    return fit(settings, task, asked.instance_type, stated, on_endpoint(bundle.requirements))


def _with_hashed_name(key: str, asked: Deployment, request: Json) -> Json:
    request = request | {"Tags": asked.aws_tags}
    digest = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
    return {key: name_prefix(asked.name) + digest[:12], **request}
