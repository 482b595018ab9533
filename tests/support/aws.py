"""A boto3 session that records requests, and checks them against the API model and the docs."""

import re

import boto3
from botocore import xform_name

from carpool_deploy.aws import contract
from support.names import ROOT

ROLE = "arn:aws:iam::123456789012:role/serving"
BUCKET = "sagemaker-us-east-1-123456789012"
ON_MOTO = {"role": ROLE, "instance_type": "ml.g4dn.xlarge"}  # moto knows no newer GPUs.


_POLICIES = "".join(
    re.findall(r"```json(.*?)```", (ROOT / "docs/iam.md").read_text(), re.DOTALL)[1:]
)
_AUTHORISED_AS = {
    "HeadBucket": "ListBucket",
    "ListObjectsV2": "ListBucket",
    "HeadObject": "GetObject",
}
_AUTHORISED_AS |= {"CopyObject": "PutObject", "DeleteObjects": "DeleteObject"}


def is_documented(call):
    return call == "GetCallerIdentity" or f':{_AUTHORISED_AS.get(call, call)}"' in _POLICIES


class WatchedSession(boto3.Session):
    def __init__(self, region="us-east-1", **clients):
        super().__init__(region_name=region)
        self.calls = []
        self.interrupt_before = None
        self._given = clients
        for client in clients.values():
            client.meta.events.register_first("provide-client-params", self._watch)
        self.events.register_first("provide-client-params", self._watch)

    def client(self, service, *arguments, **options):
        return self._given.get(service) or super().client(service, *arguments, **options)

    def requests(self, operation):
        return [request for name, request in self.calls if name == operation]

    @property
    def changes(self):
        reads = ("describe", "list", "get", "head")
        return [name for name, _ in self.calls if not name.startswith(reads)]

    def _watch(self, params, model, **_):
        operation = xform_name(model.name)
        contract.check(model.service_model.service_name, operation, params)
        assert is_documented(model.name), f"docs/iam.md does not allow {model.name}"
        self.calls.append((operation, dict(params)))
        if operation == self.interrupt_before:
            self.interrupt_before = None
            raise KeyboardInterrupt


def inventory():
    """All that exists in moto's account."""
    client = boto3.session.Session().client  # Not the watched one, which tests may have put there
    sagemaker, s3 = client("sagemaker"), client("s3")
    scaling = client("application-autoscaling")
    targets = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    configs = sagemaker.list_endpoint_configs()["EndpointConfigs"]
    alarms = client("cloudwatch").describe_alarms()["MetricAlarms"]
    found = {
        "endpoints": [e["EndpointName"] for e in sagemaker.list_endpoints()["Endpoints"]],
        "configs": [config["EndpointConfigName"] for config in configs],
        "models": [model["ModelName"] for model in sagemaker.list_models()["Models"]],
        "targets": [(target["MinCapacity"], target["MaxCapacity"]) for target in targets],
        "alarms": [alarm["AlarmName"] for alarm in alarms],
        "objects": [
            item["Key"]
            for bucket in s3.list_buckets()["Buckets"]
            if not bucket["Name"].startswith("sagemaker-output")  # moto's own canned replies
            for item in s3.list_objects_v2(Bucket=bucket["Name"]).get("Contents", [])
        ],
    }
    return {kind: names for kind, names in found.items() if names}
