"""The options of a deployment, and the checks on them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from carpool.errors import SetupError
from carpool_deploy.aws.names import check_name

OWNER_TAG = "carpool:name"
VARIANT = "AllTraffic"


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The endpoint that the user asks for. docs/deploying.md describes each field."""

    name: str
    model_id: str | os.PathLike[str] | None = None
    bundle: str | os.PathLike[str] | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    mode: str | None = None
    role: str | None = None
    instance_type: str = "ml.g5.xlarge"
    instances: int = 1
    image: str | None = None
    bucket: str | None = None
    stage_weights: bool = False
    send_token: bool = False
    min_instances: int | None = None
    max_instances: int | None = None
    target_concurrency: int = 32
    asynchronous: bool = False
    subnets: Sequence[str] = ()
    security_groups: Sequence[str] = ()
    network_isolation: bool = False
    kms_key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.instances < 1:
            raise SetupError("--instances must be at least 1")
        if self.target_concurrency < 1:
            raise SetupError("--target-concurrency must be at least 1")
        if bool(self.subnets) != bool(self.security_groups):
            raise SetupError("--subnet needs --security-group")
        if self.min_instances == 0 and not self.asynchronous:
            raise SetupError("scaling to zero needs --async")
        if self.scaling:
            fewest, most = self.scaling
            if fewest < 0 or most < max(fewest, 1):
                raise SetupError("--max-instances is too low")
        if self.send_token and self.network_isolation:
            raise SetupError("an isolated endpoint cannot use a token")
        if any(key.startswith(("carpool:", "aws:")) for key in self.tags):
            raise SetupError("a tag is reserved")

    @property
    def scaling(self) -> tuple[int, int] | None:
        """The fewest and the most instances, if their number is to follow the load."""
        if self.min_instances is None and self.max_instances is None:
            return None
        fewest = self.instances if self.min_instances is None else self.min_instances
        most = max(fewest, self.instances) if self.max_instances is None else self.max_instances
        return fewest, most

    @property
    def aws_tags(self) -> list[dict[str, str]]:
        tags = {**self.tags, OWNER_TAG: self.name}
        return [{"Key": key, "Value": tags[key]} for key in sorted(tags)]
