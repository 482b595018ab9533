import pytest
from moto import mock_aws
from transformers import LlamaConfig

from carpool_deploy.aws.account import Account
from support.aws import WatchedSession


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("carpool_deploy.bundles.bundle.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.delenv("OPTION_THREADS", raising=False)


@pytest.fixture
def aws(monkeypatch):
    monkeypatch.setattr(Account, "pause", lambda self, seconds: None)
    with mock_aws():
        yield WatchedSession()


@pytest.fixture
def on_hub(monkeypatch, tmp_path):
    """Makes a name stand for a hub model of Llama's form, of which only the config is read."""
    from carpool.models import checkpoint

    def publish(name="org/small", **sizes):
        sizes = sizes or {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 64}
        LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path / "hub")
        monkeypatch.setattr(checkpoint, "locate", lambda *_: str(tmp_path / "hub"))
        return name

    return publish
