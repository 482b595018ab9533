"""`plan` and `deploy` size a model for the back end that will run it."""

import json

import pytest
from transformers import AutoConfig

from carpool.errors import SetupError
from carpool.platform.units import GIB
from carpool.settings import resolve
from carpool_deploy.planning.plan import make_plan
from support.aws import ROLE
from support.commands import carpool

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPTION_DTYPE")

    def save(model_type="llama", **changes):
        shape = LLAMA_70B | {"architectures": ["LlamaForCausalLM"]} if model_type == "llama" else {}
        AutoConfig.for_model(model_type, **(shape | changes)).save_pretrained(tmp_path / "hub")
        monkeypatch.setattr("carpool.models.checkpoint.locate", lambda *_: str(tmp_path / "hub"))
        return "org/large"

    return save


def plan_for(model_id, **settings):
    plan = make_plan(resolve({"model_id": model_id, **settings}, {}), length=None)
    return {row["instance"].removeprefix("ml."): row for row in plan["instances"]}


def test_70b_in_awq_fits_four_a10g_on_vllm(saved):
    plan = plan_for(saved(quantization_config=AWQ))
    four, one = plan["g5.12xlarge"], plan["g5.xlarge"]
    assert (four["fits"], four["backend"], four["degree"]) == (True, "vllm", 4)
    # 68.5 billion weights of 4 bits, a scale and a zero for each 128, and a 16-bit vocabulary.
    stored = 68.45e9 * (0.5 + 2.5 / 128) + 2 * 32000 * 8192 * 2
    assert 4 * four["weight_bytes_per_gpu"] == pytest.approx(stored, rel=0.01)
    assert plan["p4d.24xlarge"]["fits"]
    assert not one["fits"] and "its weights take 34.1 of each GPU's" in one["why_not"]


def test_kv_heads_are_copied_when_there_are_too_few(saved):
    def tokens(kv_heads, **settings):
        plan = plan_for(saved(num_key_value_heads=kv_heads), backend="vllm", **settings)
        assert plan["g5.48xlarge"]["degree"] == 8
        return plan["g5.48xlarge"]["kv_tokens_per_copy"]

    assert tokens(2) == tokens(8) > 0
    assert tokens(8, kv_cache_dtype="fp8") == pytest.approx(2 * tokens(8), abs=1)


def test_fp8_at_load_and_pipeline_stages_shrink_each_gpus_share(saved):
    in_fp8 = plan_for(saved(), quantize="fp8")["g6e.12xlarge"]
    assert in_fp8["backend"] == "vllm"
    assert in_fp8["degree"] * in_fp8["weight_bytes_per_gpu"] == pytest.approx(65 * GIB, rel=0.01)
    staged = plan_for(saved(), backend="vllm", pipeline_parallel_degree=2)
    assert (staged["g5.48xlarge"]["degree"], staged["g5.48xlarge"]["stages"]) == (4, 2)
    assert "with 2 stages is too high" in staged["g5.xlarge"]["why_not"]


def test_a_gpu_that_is_too_old_is_named(saved):
    model_id = saved("gpt_oss", num_hidden_layers=2, quantization_config={"quant_method": "mxfp4"})
    plan = plan_for(model_id, backend="vllm")
    assert "needs compute capability 8.0" in plan["g4dn.xlarge"]["why_not"]
    assert plan["g5.xlarge"]["fits"]


def test_the_table_and_a_dry_run_say_which_back_end_and_why(saved):
    model_id = saved(quantization_config=AWQ)
    table = carpool("plan", model_id).stdout
    assert "back end vllm, because transformers needs" in table and "no, on vllm: " in table
    flags = ["deploy", "big", "--model", model_id, "--role", ROLE, "--dry-run"]
    result = carpool(*flags, "--instance-type=ml.g5.12xlarge")
    assert "Using back end vllm, because transformers needs" in result.stderr
    assert "degree 4" in result.stderr
    (config,) = [line for line in result.stdout.splitlines() if "create_endpoint_config" in line]
    (variant,) = json.loads(config.partition(" ")[2])["ProductionVariants"]
    assert variant["InstanceType"] == "ml.g5.12xlarge"
    with pytest.raises(SetupError, match="the image's vLLM needs a GPU"):
        carpool(*flags, "--instance-type=ml.m5.24xlarge")
