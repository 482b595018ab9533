import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from transformers import AutoConfig

import carpool
from carpool.distributed import degrees
from carpool.settings import Settings
from carpool_deploy.planning.footprint import Footprint
from support import tiny_models
from support.names import GPT2, ROOT, SMOL
from support.needs import require
from support.oracle import oracle, token_ids
from support.servers import engine_jars, ranks_under

PROMPTS = ["a", "a longer prompt, to be padded", "b c"]


@pytest.mark.parametrize(("name", "degree"), [("t5", 2), ("bloom", 2), ("mixtral", 2), ("phi3", 3)])
@pytest.mark.slow("bloom", "mixtral", "phi3")
def test_packed_and_padded_models_alike(tiny, name, degree):
    options = [{}, {}, {"num_beams": 2}]
    # T5 is the one that DeepSpeed's own choice of dtype would spoil.
    unset = {"dtype": "auto", "native_kernels": False} if name == "t5" else {}
    with carpool.load(tiny(name), tensor_parallel_degree=degree, **unset) as model:
        results = model.generate(PROMPTS, options, details=True)
        info = model._service.engine.runner.info
    expected = [oracle(tiny(name)).ids(p, **own) for p, own in zip(PROMPTS, options, strict=True)]
    assert [token_ids(result) for result in results] == expected
    assert (info.packed, info.dtype) == (name in tiny_models.PACKED, "float32")
    planned = Footprint(AutoConfig.from_pretrained(tiny(name)), Settings())
    assert planned.weight_bytes(oracle(tiny(name)).model.dtype, degree) == pytest.approx(
        max(info.weight_bytes), rel=0.05
    )


@pytest.mark.parametrize("degree", [2, 3])
def test_ranks_that_run_ahead_give_the_same_bits_alone_and_in_any_batch(tiny, monkeypatch, degree):
    # With this, ranks take a GPU's order of work. The native kernels still do the arithmetic.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    settings = {"tensor_parallel_degree": degree, "max_batch_tokens": 2048, "prefix_caching": False}
    options = {"details": True, "top_n_tokens": 20, "max_new_tokens": 9, "repetition_penalty": 1.4}
    prompt = "a prompt of more than one block"
    with carpool.load(tiny(), **settings) as model:
        info = model._service.engine.runner.info
        alone = model.generate(prompt, **options)
        # The larger batch is over the size at which sums are shared out among the ranks.
        for others in (["b"], [letter * 199 for letter in "abcdefgh"]):
            beside = model.generate([*others, prompt], **options)[-1]
            assert beside["details"]["top_tokens"] == alone["details"]["top_tokens"]
        beams = model.generate([prompt, "b"], [{"num_beams": 3}, {}])[0]
    assert info.is_asynchronous
    assert "batch_invariant" in info.speedups
    assert token_ids(alone) == oracle(tiny()).ids(prompt, max_new_tokens=9, repetition_penalty=1.4)
    assert beams["generated_text"] == oracle(tiny()).text(prompt, num_beams=3)


def test_ranks_that_take_too_long_to_load_are_ended(tiny):
    others = ranks_under(os.getpid())
    with pytest.raises(carpool.SetupError, match=r"over 0.2 s \(rank_load_timeout\)"):
        carpool.load(tiny(), tensor_parallel_degree=2, rank_load_timeout=0.2)
    assert ranks_under(os.getpid()) == others


@pytest.mark.parametrize(
    ("name", "degree", "message"),
    [
        (SMOL, 4, "3 KV heads; degrees that work: 1, 2, 3; or use vLLM"),
        (GPT2, 2, "cannot split gpt2 models; degrees that work: 1; or use vLLM"),
    ],
)
def test_a_degree_that_the_model_cannot_take(name, degree, message):
    with pytest.raises(carpool.SetupError, match=message):
        carpool.load(name, tensor_parallel_degree=degree)


def test_without_deepspeed(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    for degree in (1, "max"):
        result = carpool.load(tiny(), tensor_parallel_degree=degree).generate("a")
        assert result["generated_text"] == oracle(tiny()).text("a")
    with pytest.raises(carpool.SetupError, match="pip install deepspeed"):
        carpool.load(tiny(), tensor_parallel_degree=3)


@pytest.mark.parametrize(("gpus", "degree"), [(1, 1), (2, 2), (8, 3)])
def test_max_is_as_many_gpus_as_the_model_can_use(tiny, monkeypatch, gpus, degree):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    settings = Settings(device="cuda", tensor_parallel_degree="max")
    assert degrees.choose_degree(AutoConfig.from_pretrained(tiny()), settings) == degree


# DJL will not start mpirun without GPUs, so this makes the calls that its worker would.
WORKER = """
import json, os, sys
from djl_python import Input
from model.model import handle

warm_up = Input()
warm_up.properties.update(model_dir=".", model_id=sys.argv[1], tensor_parallel_degree=2)
handle(warm_up)
report = {"loaded": "torch" in sys.modules}
if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
    request = Input()
    request.content.add("data", b'{"inputs": "a"}')
    report |= json.loads(handle(request).content.value_at(0))
open(os.path.join(sys.argv[2], os.environ["OMPI_COMM_WORLD_RANK"]), "w").write(json.dumps(report))
"""


@pytest.mark.slow
def test_under_mpirun_the_first_process_launches_and_the_others_load_nothing(tiny, tmp_path):
    require(shutil.which("mpirun"), "Open MPI")
    zipfile.ZipFile(next(engine_jars().glob("python-*.jar"))).extractall(tmp_path / "engine")
    mpirun = ["mpirun", "-np", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'engine'}{os.pathsep}{ROOT}"}
    subprocess.run([*mpirun, sys.executable, "-c", WORKER, tiny(), tmp_path], env=env, check=True)
    assert [json.loads((tmp_path / rank).read_text()) for rank in "01"] == [
        {"loaded": True, "generated_text": oracle(tiny()).text("a")},
        {"loaded": False},
    ]
