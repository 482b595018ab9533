import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from carpool.settings import NAMES
from carpool_deploy.aws.images import image_uri
from carpool_deploy.bundles.bundle import Bundle
from carpool_deploy.sagemaker.create_requests import server_environment
from support.names import ROOT

DEPLOY = ROOT / "deploy"
MANIFESTS = sorted((DEPLOY / "kubernetes").rglob("*.yaml"))
NODES = DEPLOY / "kubernetes" / "several-nodes"


@pytest.mark.parametrize(
    "command",
    [
        ["hadolint", DEPLOY / "Dockerfile", NODES / "Dockerfile"],
        ["check-jsonschema", "--builtin-schema=vendor.compose-spec", DEPLOY / "compose.yaml"],
        ["kubernetes-validate", "--strict", *MANIFESTS],
    ],
    ids=lambda command: command[0],
)
def test_the_linters_pass(command):
    program = Path(sys.executable).with_name(command[0])
    result = subprocess.run([program, *command[1:]], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_image_is_set_up_as_an_endpoint_is():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assigned = dict(re.findall(r"\b([A-Z_]+)=(\S+)", dockerfile))
    assert server_environment(Bundle.open(ROOT).properties).items() <= assigned.items()
    assert assigned["IMAGE"] == image_uri("us-east-1")


def test_several_nodes_have_a_gpu_for_each_rank_and_the_same_image():
    head, workers = (
        yaml.safe_load((NODES / name).read_text())["spec"] for name in ("head.yaml", "workers.yaml")
    )
    containers = [each["template"]["spec"]["containers"][0] for each in (head, workers)]
    variables = {variable["name"]: variable.get("value") for variable in containers[0]["env"]}
    gpus = {container["resources"]["limits"]["nvidia.com/gpu"] for container in containers}
    assert gpus == {variables["OPTION_TENSOR_PARALLEL_DEGREE"]}
    assert int(variables["OPTION_PIPELINE_PARALLEL_DEGREE"]) == 1 + workers["replicas"]
    assert f"IMAGE={image_uri('us-east-1')}" in (NODES / "Dockerfile").read_text()


def test_variables_name_real_settings_and_compose_binds_loopback():
    texts = [path.read_text() for path in (DEPLOY / "compose.yaml", *MANIFESTS)]
    used = {name.lower() for name in re.findall(r"OPTION_([A-Z_]+)", "".join(texts))}
    assert {"max_batch_inputs"} < used <= set(NAMES)
    assert yaml.safe_load(texts[0])["services"]["carpool"]["ports"] == ["127.0.0.1:8080:8080"]
