"""Which back end serves a model. Nothing here needs vLLM."""

import subprocess
import sys

import pytest
from transformers import AutoConfig

import carpool
from carpool.backends.choice import Machine, choose_backend
from carpool.backends.vllm import options
from carpool.backends.vllm.degrees import working_degrees
from carpool.settings import Settings

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
PACKED = {"quantization_config": {"quant_method": "compressed-tensors"}}
EVERYTHING = {"vllm", "deepspeed", "compressed_tensors"}


def choice_for(model_type="llama", config=None, modules=EVERYTHING, **settings):
    settings = Settings(**({"task": "text-generation"} | settings))
    config = AutoConfig.for_model(model_type, **(config or {}))
    return choose_backend(config, settings, Machine(modules.__contains__, (8, 6)))


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ({}, None),
        ({"tensor_parallel_degree": 4}, None),
        ({"quantize": "int8"}, None),
        ({"model_type": "t5"}, None),
        ({"task": "text-classification"}, None),
        ({"model_type": "mixtral"}, "vLLM has fused kernels for experts"),
        ({"config": PACKED}, "faster kernels for compressed-tensors"),
        ({"other_options": {"kv_cache_dtype": "fp8"}}, "only vLLM uses kv_cache_dtype"),
    ],
)
def test_auto_keeps_carpools_engine_where_that_can_serve(case, advice):
    choice = choice_for(**case)
    assert choice.backend == "carpool"
    assert advice in choice.advice if advice else not choice.advice


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"config": AWQ}, "transformers needs"),
        ({"config": PACKED, "tensor_parallel_degree": 2}, "on Carpool's engine"),
        ({"quantize": "fp8"}, "no quantize=fp8"),
        ({"config": {"num_key_value_heads": 2}, "tensor_parallel_degree": 4}, "KV heads"),
    ],
)
def test_auto_takes_vllm_for_what_would_be_refused_if_it_is_there(case, reason):
    choice = choice_for(**case)
    assert (choice.backend, reason in choice.reason) == ("vllm", True), choice
    assert choice_for(**case, modules=EVERYTHING - {"vllm"}).backend == "carpool"
    assert choice_for(**case, backend="carpool").backend == "carpool"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"backend": "vllm"}, "pip install vllm"),
        ("llama", {"quantize": "fp8"}, "not fp8; or use vLLM .pip install vllm"),
        ("llama", {"kv_cache_dtype": "fp8"}, "vLLM's options need backend=vllm"),
        ("t5", {"backend": "vllm"}, "only Carpool's engine runs models with an encoder"),
    ],
)
def test_an_error_says_what_to_do(tiny, name, settings, message):
    with pytest.raises(carpool.SetupError, match=message):
        carpool.load(tiny(name), **settings)


def test_the_serving_process_never_imports_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('vllm was imported')")
    code = "import carpool.service.engines, carpool.backends.vllm.engine, carpool_deploy.cli.app"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_vllm_splits_evenly_and_copies_kv_heads():
    shape = {"hidden_size": 768, "num_attention_heads": 24, "num_key_value_heads": 4}
    assert working_degrees(AutoConfig.for_model("llama", **shape), 12) == [1, 2, 4, 8, 12]
    # 11,008 is 86 groups of 128.
    assert working_degrees(AutoConfig.for_model("llama", **AWQ), 8) == [1, 2]


def test_vllms_environment(monkeypatch):
    monkeypatch.delenv("VLLM_HOST_IP")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    plain = options.environment(Settings())
    assert (plain["VLLM_NO_USAGE_STATS"], plain["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert "VLLM_BATCH_INVARIANT" not in plain
    assert options.environment(Settings(batch_invariant=True))["VLLM_BATCH_INVARIANT"] == "1"
    assert options.environment(Settings(device="cuda:2"))["CUDA_VISIBLE_DEVICES"] == "6,7"
    on_ray = Settings(other_options={"distributed_executor_backend": "ray"})
    assert "VLLM_HOST_IP" not in options.environment(on_ray)
