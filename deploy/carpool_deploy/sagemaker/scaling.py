"""Makes the number of instances follow the requests in flight."""

from carpool_deploy.aws.account import Account, AwsError, Json
from carpool_deploy.sagemaker.deployment import VARIANT, Deployment
from carpool_deploy.terminal import say

_SERVICE = "application-autoscaling"
_TRACKING_POLICY = "carpool-load"
_WAKE_POLICY = "carpool-wake"
_CONCURRENCY = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
# A new instance takes minutes to load, so one is added quickly and given up slowly.
_COOLDOWNS = {"ScaleOutCooldown": 120, "ScaleInCooldown": 600}


class Scaling:
    """The autoscaling of one endpoint: its scalable target, its policies and its alarm."""

    def __init__(self, account: Account, name: str) -> None:
        self._account = account
        self._name = name
        self._alarm = f"{_WAKE_POLICY}-{name}"
        self._target = {
            "ServiceNamespace": "sagemaker",
            "ResourceId": f"endpoint/{name}/variant/{VARIANT}",
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        }

    def bounds(self) -> tuple[int, int] | None:
        request: Json = {**self._target, "ResourceIds": [self._target["ResourceId"]]}
        del request["ResourceId"]
        try:
            targets = self._call("describe_scalable_targets", **request)["ScalableTargets"]
        except AwsError as error:
            # A user who does not use autoscaling should need no permission for it.
            if error.aws_code.startswith("AccessDenied"):
                return None
            raise
        return (targets[0]["MinCapacity"], targets[0]["MaxCapacity"]) if targets else None

    def apply(self, asked: Deployment) -> None:
        """Changes only what differs. It leaves alone scaling that the user set up by hand."""
        bounds = self.bounds()
        policies = self._policies() if bounds else {}
        if not asked.scaling:
            if _TRACKING_POLICY in policies:
                self.remove()
            return
        fewest, most = asked.scaling
        if bounds != asked.scaling:
            say(f"Scaling between {fewest} and {most} instances")
            limits = {"MinCapacity": fewest, "MaxCapacity": most}
            self._call("register_scalable_target", **self._target, **limits)
        tracking = self._tracking(asked)
        current = policies.get(_TRACKING_POLICY, {}).get(
            "TargetTrackingScalingPolicyConfiguration", {}
        )
        if any(current.get(key) != value for key, value in tracking.items()):
            self._put_policy(_TRACKING_POLICY, "TargetTrackingScaling", tracking)
        if fewest == 0 and not (_WAKE_POLICY in policies and self._has_alarm()):
            self._wake_on_backlog()

    def remove(self) -> bool:
        """Returns whether there was any. AWS deletes the policies too, but not Carpool's alarm."""
        if not self.bounds():
            return False
        say("Removing the autoscaling")
        if _WAKE_POLICY in self._policies():
            self._account.find("cloudwatch", "delete_alarms", AlarmNames=[self._alarm])
        self._call("deregister_scalable_target", **self._target)
        return True

    def _tracking(self, asked: Deployment) -> Json:
        backlog = self._metric("ApproximateBacklogSizePerInstance")
        metric = (
            {"CustomizedMetricSpecification": backlog}
            if asked.asynchronous
            else {"PredefinedMetricSpecification": {"PredefinedMetricType": _CONCURRENCY}}
        )
        return {"TargetValue": float(asked.target_concurrency), **metric, **_COOLDOWNS}

    def _wake_on_backlog(self) -> None:
        """With no instance, target tracking would wait for the backlog to pass its target."""
        steps = {
            "AdjustmentType": "ChangeInCapacity",
            "MetricAggregationType": "Average",
            "Cooldown": 300,
            "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 1}],
        }
        self._account.call(
            "cloudwatch",
            "put_metric_alarm",
            AlarmName=self._alarm,
            AlarmActions=[self._put_policy(_WAKE_POLICY, "StepScaling", steps)["PolicyARN"]],
            **self._metric("HasBacklogWithoutCapacity"),
            Period=60,
            EvaluationPeriods=1,
            Threshold=1.0,
            ComparisonOperator="GreaterThanOrEqualToThreshold",
        )

    def _has_alarm(self) -> bool:
        reply = self._account.call("cloudwatch", "describe_alarms", AlarmNames=[self._alarm])
        return bool(reply["MetricAlarms"])

    def _metric(self, name: str) -> Json:
        return {
            "MetricName": name,
            "Namespace": "AWS/SageMaker",
            "Dimensions": [{"Name": "EndpointName", "Value": self._name}],
            "Statistic": "Average",
        }

    def _policies(self) -> dict[str, Json]:
        listed = self._call("describe_scaling_policies", **self._target)["ScalingPolicies"]
        return {policy["PolicyName"]: policy for policy in listed}

    def _put_policy(self, name: str, kind: str, configuration: Json) -> Json:
        policy = {
            "PolicyName": name,
            "PolicyType": kind,
            f"{kind}PolicyConfiguration": configuration,
        }
        return self._call("put_scaling_policy", **self._target, **policy)

    def _call(self, operation: str, **request: object) -> Json:
        return self._account.call(_SERVICE, operation, **request)
