import os
import signal

# Before anything imports boto3 or starts DJL: no telemetry, no metadata calls, no real keys.
os.environ.update(
    OPT_OUT_TRACKING="true",
    DJL_OFFLINE="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    LANGSMITH_TRACING="false",
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    NO_PROXY="127.0.0.1,localhost",
)
# Tests move XDG_CACHE_HOME, and the models should stay where they are.
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
for name in [
    name for name in os.environ if name.startswith(("OPTION_", "AWS_PROFILE", "CARPOOL_API"))
]:
    del os.environ[name]
os.environ["OPTION_DTYPE"] = "float32"  # The oracle's, whatever this CPU would choose
if "PYTEST_XDIST_WORKER" in os.environ:  # The other worker has the other core.
    os.environ.update(OMP_NUM_THREADS="1", OPTION_THREADS="1")

# A shell's background job ignores SIGINT, and the servers that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from carpool.platform import imports  # noqa: E402

imports.preload()

from support.on_vllm import HTTP_SUITE  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--backend", choices=["carpool", "vllm"], default="carpool")


def pytest_configure(config):
    if config.getoption("--backend") == "vllm":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Even in eager mode, vLLM compiles its sampler.


def pytest_ignore_collect(collection_path, config):
    """Each back end has an environment of its own, and only the HTTP suite runs in both."""
    folder = collection_path.parent.name
    if not collection_path.name.startswith("test_"):
        return None
    if config.getoption("--backend") == "carpool":
        return folder == "on_vllm" or None
    is_shared = folder == "hosts" and collection_path.name in HTTP_SUITE
    return not (is_shared or folder == "on_vllm") or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]
    for item in items:  # Tests that share a server or a loaded model stay on one worker, in order.
        host = getattr(item, "callspec", None) and item.callspec.params.get("server")
        item.add_marker(pytest.mark.xdist_group(host or item.path.stem))


def is_slow(item):
    if not (marker := item.get_closest_marker("slow")):
        return False
    return not marker.args or any(value in marker.args for value in item.callspec.params.values())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model, by architecture."""
    from support import tiny_models

    root = tmp_path_factory.mktemp("tiny")

    def folder(name="llama"):
        if not (root / name).exists():
            tiny_models.save(name, root / name)
        return str(root / name)

    return folder
