"""What the user asks for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from carpool.errors import SetupError
from carpool_deploy.aws.names import check_name

OWNER_TAG = "carpool:name"
VARIANT = "AllTraffic"


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The keyword arguments of `deploy`. docs/deploying.md says what each one does."""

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
        scaling = self.scaling
        for is_wrong, problem in (
            (self.instances < 1, "--instances must be at least 1"),
            (self.target_concurrency < 1, "--target-concurrency must be at least 1"),
            (
                bool(self.subnets) != bool(self.security_groups),
                "--subnet needs --security-group",
            ),
            (self.min_instances == 0 and not self.asynchronous, "scaling to zero needs --async"),
            (scaling and not 0 <= scaling[0] <= scaling[1] > 0, "--max-instances is too low"),
            (self.send_token and self.network_isolation, "an isolated endpoint cannot use a token"),
            (
                any(key.startswith(("carpool:", "aws:")) for key in self.tags),
                "a tag is reserved",
            ),
        ):
            if is_wrong:
                raise SetupError(problem)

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
