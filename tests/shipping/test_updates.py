"""What moto cannot do. SageMaker is botocore's Stubber here, and the other services are moto."""

import time

import boto3
import pytest
from botocore.stub import ANY, Stubber

from carpool.errors import SetupError
from carpool_deploy import deploy
from carpool_deploy.aws.account import Account
from carpool_deploy.sagemaker.create_requests import plan_config, plan_model
from carpool_deploy.sagemaker.deployment import Deployment
from carpool_deploy.sagemaker.scaling import Scaling
from support.aws import ROLE, WatchedSession, inventory

ARN = "arn:aws:sagemaker:us-east-1:123456789012:resource/demo"
OLD = "demo-000000000000"
CREATED = {"CreationTime": 0}


class Script:
    """SageMaker's side of one run of deploy, in order."""

    def __init__(self, **options):
        self.options = {"role": ROLE} | options
        asked = Deployment(name="demo", **self.options)
        self.tags = asked.aws_tags
        self.new = plan_config(asked, plan_model(Account(), asked))["EndpointConfigName"]
        client = boto3.client("sagemaker")
        self.session = WatchedSession(sagemaker=client)
        self.stubber = Stubber(client)
        self.answer = self.stubber.add_response

    def missing(self, operation):
        self.stubber.add_client_error(operation, "ValidationException", "Could not find it.")

    def states(self, *states, **more):
        for status, config in states:
            described = {"EndpointName": "demo", "EndpointArn": ARN, "LastModifiedTime": 0}
            described |= {"EndpointStatus": status, "EndpointConfigName": config}
            self.answer("describe_endpoint", described | CREATED | more)

    def owned(self):
        self.answer("list_tags", {"Tags": self.tags})

    def creates_model_and_config(self):
        self.missing("describe_model")
        self.answer("create_model", {"ModelArn": ARN})
        self.missing("describe_endpoint_config")
        self.answer("create_endpoint_config", {"EndpointConfigArn": ARN})

    def begins_update(self, old_type="ml.g5.xlarge", keeps_count=False):
        self.states(("InService", OLD))
        self.owned()
        self.creates_model_and_config()
        old = {"EndpointConfigName": OLD, "EndpointConfigArn": ARN} | CREATED
        variants = [{"VariantName": "AllTraffic", "InstanceType": old_type}]
        self.answer("describe_endpoint_config", old | {"ProductionVariants": variants})
        request = {"EndpointName": ANY, "EndpointConfigName": self.new}
        request["RetainAllVariantProperties"] = keeps_count
        self.answer("update_endpoint", {"EndpointArn": ARN}, request)

    def removes_the_old_version(self):
        for key, operation in (("EndpointConfig", "endpoint_config"), ("Model", "model")):
            listed = [{f"{key}Name": OLD, f"{key}Arn": ARN} | CREATED]
            self.answer(f"list_{operation}s", {f"{key}s": listed})
            self.owned()
            self.answer(f"delete_{operation}", {}, {f"{key}Name": OLD})

    def run(self):
        with self.stubber:
            try:
                deploy("demo", session=self.session, **self.options)
            finally:
                self.stubber.assert_no_pending_responses()


@pytest.fixture
def script(aws, on_hub):
    return lambda **options: Script(model_id=on_hub(), **options)


def test_a_change_updates_in_place_and_then_removes_the_old_version(script):
    sagemaker = script(max_instances=4)
    sagemaker.begins_update(keeps_count=True)
    sagemaker.states(("Updating", OLD), ("Updating", OLD), ("InService", sagemaker.new))
    for _ in sagemaker.tags:
        sagemaker.owned()
    sagemaker.removes_the_old_version()
    sagemaker.run()
    changes = sagemaker.session.changes
    assert changes[-3:] == ["invoke_endpoint", "delete_endpoint_config", "delete_model"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("InService", f"rolled back to {OLD}: .*no reason"),
        ("UpdateRollbackFailed", "RollbackFailed"),
    ],
)
def test_a_rollback_is_a_failure_that_keeps_the_old_version(script, capsys, ending, message):
    cloudwatch, group = boto3.client("logs"), {"logGroupName": "/aws/sagemaker/Endpoints/demo"}
    cloudwatch.create_log_group(**group)
    cloudwatch.create_log_stream(**group, logStreamName="i-1")
    events = [{"timestamp": int(time.time() * 1000), "message": "CUDA out of memory"}]
    cloudwatch.put_log_events(**group, logStreamName="i-1", logEvents=events)
    Scaling(Account(), "demo").apply(Deployment(name="demo", max_instances=4))
    sagemaker = script(max_instances=4)
    sagemaker.begins_update(old_type="ml.g4dn.xlarge")
    sagemaker.states(("Updating", OLD), ("RollingBack", OLD), (ending, OLD), (ending, OLD))
    with pytest.raises(SetupError, match=message):
        sagemaker.run()
    said, changes = capsys.readouterr().err, sagemaker.session.changes
    assert "CUDA out of memory" in said and "Still costing money: the instances of demo" in said
    assert changes.index("deregister_scalable_target") < changes.index("update_endpoint")
    assert inventory()["targets"] == [(1, 4)]


def test_a_quota_error_names_the_fix_and_what_costs_money(script, capsys):
    sagemaker = script()
    sagemaker.missing("describe_endpoint")
    sagemaker.creates_model_and_config()
    sagemaker.missing("create_endpoint")  # The config is not visible yet.
    limit = "The account-level service limit 'ml.g5.xlarge for endpoint usage' is 0 Instances."
    sagemaker.stubber.add_client_error("create_endpoint", "ResourceLimitExceeded", limit)
    sagemaker.missing("describe_endpoint")
    with pytest.raises(SetupError, match=r"is 0 Instances; ask for more under Service Quotas"):
        sagemaker.run()
    assert "Still costing money: the files in s3://" in capsys.readouterr().err


def test_a_failed_endpoint_is_replaced_and_a_new_failure_gives_its_reason(script, capsys):
    sagemaker = script()
    sagemaker.states(("Failed", OLD))
    sagemaker.owned()
    sagemaker.answer("delete_endpoint", {})
    sagemaker.states(("Deleting", OLD))
    sagemaker.missing("describe_endpoint")
    sagemaker.creates_model_and_config()
    sagemaker.answer("create_endpoint", {"EndpointArn": ARN})
    failed = "Failed", sagemaker.new
    sagemaker.states(("Creating", sagemaker.new), failed, failed, FailureReason="No ping.")
    with pytest.raises(SetupError, match="demo is Failed: No ping"):
        sagemaker.run()
    assert "the instances" not in capsys.readouterr().err


def test_an_interrupted_update_is_awaited_and_not_sent_again(script, monkeypatch, capsys):
    def interrupt(self, seconds):
        monkeypatch.setattr(Account, "pause", lambda *_: None)
        raise KeyboardInterrupt

    monkeypatch.setattr(Account, "pause", interrupt)
    first = script()
    first.begins_update()
    first.states(("Updating", OLD), ("Updating", OLD))
    with pytest.raises(KeyboardInterrupt):
        first.run()
    assert "run the same command to continue" in capsys.readouterr().err

    second = script()
    second.states(("Updating", OLD))
    second.owned()
    second.states(("InService", second.new))
    second.removes_the_old_version()
    second.run()
    assert second.session.changes == ["invoke_endpoint", "delete_endpoint_config", "delete_model"]
