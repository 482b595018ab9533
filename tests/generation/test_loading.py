import shutil
from pathlib import Path

import boto3
import pytest
import torch
from moto import mock_aws
from safetensors.torch import load_file, save_file

import carpool
from support.oracle import oracle


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny(), tmp_path / "model"))


def test_from_s3_and_again_after_the_weights_change(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with mock_aws():
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="models")
        s3.put_object(Bucket="models", Key="v1-other/config.json", Body=b"broken")
        for name in ("llama", "gpt2"):
            for path in Path(tiny(name)).iterdir():
                s3.upload_file(str(path), "models", f"v1/{path.name}")
            result = carpool.load("s3://models/v1").generate("hi")
            assert result["generated_text"] == oracle(tiny(name)).text("hi")
        with pytest.raises(carpool.SetupError, match="no files under s3://models/v2"):
            carpool.load("s3://models/v2")
        s3.put_object(Bucket="models", Key="v3/../../escape", Body=b"")
        with pytest.raises(carpool.SetupError, match="points outside"):
            carpool.load("s3://models/v3")


def test_weights_cut_short(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-999])
    with pytest.raises(carpool.SetupError, match="damaged or cut short"):
        carpool.load(copy)


def test_missing_weights_are_not_made_up(copy):
    tensors = load_file(copy / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, copy / "other.safetensors")
    (copy / "other.safetensors").replace(copy / "model.safetensors")
    with pytest.raises(carpool.SetupError, match=r"lacks 1 weights .* such as lm_head.weight"):
        carpool.load(copy)


def test_pickled_weights_need_the_operators_consent(tiny, copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(carpool.SetupError, match="allow_pickle=true"):
        carpool.load(copy)
    result = carpool.load(copy, allow_pickle=True).generate("hi")
    assert result["generated_text"] == oracle(tiny()).text("hi")


def test_a_models_own_code_needs_the_operators_consent(copy):
    (copy / "config.json").write_text('{"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}')
    with pytest.raises(carpool.SetupError, match="trust_remote_code=true"):
        carpool.load(copy)


def test_settings_that_the_model_cannot_meet(tiny, tmp_path):
    for model_id, settings, message in [
        (tiny(), {"max_model_len": 999}, "the model has 256 positions"),
        (tiny(), {"kv_cache_mb": 0.001}, "raise kv_cache_mb"),
        ("./nowhere", {}, "there is no folder ./nowhere"),
        (tmp_path, {}, "has no config.json"),
    ]:
        with pytest.raises(carpool.SetupError, match=message):
            carpool.load(model_id, **settings)


def test_16_bit_storage_is_used_only_where_it_loses_nothing():
    from carpool.layers.prepacked_linear import PrepackedLinear

    full, hidden = torch.randn(64, 64), torch.randn(3, 64)
    for weight in (full, full.bfloat16().float(), full.bfloat16().float() * 2**17):
        product = PrepackedLinear(weight, None)(hidden)
        torch.testing.assert_close(product / weight.std(), hidden @ weight.T / weight.std())
