"""LoRA adapters and checkpoints that were saved quantised."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import carpool
from support import tiny_models
from support.oracle import Oracle, oracle, token_ids

PROMPTS = ["a prompt", "another, longer one"]


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.slow(2)
def test_a_lora_adapter_is_merged(tiny, tmp_path, degree):
    tuned = Oracle(tiny())
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned.model = get_peft_model(tuned.model, lora).eval()
    tuned.model.save_pretrained(tmp_path)
    with carpool.load(tmp_path, tensor_parallel_degree=degree) as model:
        got = [token_ids(result) for result in model.generate(PROMPTS, details=True)]
    assert got == list(map(tuned.ids, PROMPTS)) != list(map(oracle(tiny()).ids, PROMPTS))


def test_another_kind_of_adapter_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "PREFIX_TUNING"}')
    with pytest.raises(carpool.SetupError, match="is not a LoRA adapter"):
        carpool.load(tmp_path)


def test_a_bitsandbytes_checkpoint_runs_packed(tmp_path):
    whole, folder = tmp_path / "whole", tmp_path / "quantised"
    tiny_models.save("llama", whole, hidden_size=192, intermediate_size=256, initializer_range=0.1)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    AutoModelForCausalLM.from_pretrained(whole, quantization_config=four_bits).save_pretrained(
        folder
    )
    tiny_models.tokenizer().save_pretrained(folder)
    model = carpool.load(folder)
    got = [token_ids(result) for result in model.generate(PROMPTS, details=True, max_new_tokens=4)]
    assert got == [Oracle(folder).ids(prompt, max_new_tokens=4) for prompt in PROMPTS]
    assert model._service.engine.runner.info.packed
    with pytest.raises(carpool.SetupError, match="quantised with bitsandbytes cannot be split"):
        carpool.load(folder, tensor_parallel_degree=2)


def with_quantisation(source, tmp_path, described):
    folder = shutil.copytree(source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    return folder


def test_an_fp8_checkpoint(tiny, tmp_path):
    described = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    folder = with_quantisation(tiny(), tmp_path, described)
    tensors = load_file(f"{tiny()}/model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 8 for n in tensors[name].shape], 1 / 64)
    save_file(tensors, folder / "model.safetensors")
    got = [token_ids(result) for result in carpool.load(folder).generate(PROMPTS, details=True)]
    assert got == list(map(Oracle(folder).ids, PROMPTS))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("awq", r"quantised with awq \(pip install gptqmodel\)"),
        ("gptq", r"quantised with gptq \(pip install gptqmodel optimum\)"),
        ("exl9", "quantised with exl9, which transformers cannot load"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(tiny, tmp_path, method, message):
    folder = with_quantisation(tiny(), tmp_path, {"quant_method": method, "bits": 4})
    with pytest.raises(carpool.SetupError, match=message):
        carpool.load(folder)
