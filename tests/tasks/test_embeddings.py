"""An embedding model gives what sentence-transformers gives, whatever it was saved with."""

import json
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import carpool
from carpool.settings import Settings
from carpool_deploy import compiling
from carpool_deploy.bundles.weights import model_files
from support import tiny_encoders
from support.in_process import load_service, replies
from support.names import words
from support.samples import close_to
from support.tiny_encoders import LIMIT, WIDTH

TEXTS = ["a", "Some Words [MASK] here.", words(30), "b"]
LONG = "start " + words(5000) + "end"
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPT = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    cased = tiny_encoders.word_pieces(do_lower_case=False)
    return tiny_encoders.save_bert(tmp_path_factory.mktemp("bert"), tokenizer=cased)


def stack(base, *head, encoder=None, **options):
    return SentenceTransformer(
        modules=[modules.Transformer(base, **(encoder or {})), *head], device="cpu", **options
    )


def mean():
    return modules.Pooling(WIDTH)


def with_adapter(model):
    model.add_adapter(LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    return model


def static(_):
    table = modules.StaticEmbedding(tiny_encoders.word_pieces(), embedding_dim=8)
    return SentenceTransformer(modules=[table, modules.Normalize()], device="cpu")


def router(base):
    routes = [[modules.Transformer(base), modules.Pooling(WIDTH, mode)] for mode in ("cls", "max")]
    return SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], device="cpu")


def convolution():
    return modules.CNN(WIDTH, WIDTH, kernel_sizes=[3])


MODELS = {
    "every pooling": lambda base: stack(base, modules.Pooling(WIDTH, POOLINGS)),
    "prompt left out": lambda base: stack(
        base, modules.Pooling(WIDTH, POOLINGS, include_prompt=False), **PROMPT
    ),
    "normalize before dense": lambda base: stack(
        base, mean(), modules.Normalize(), modules.Dense(WIDTH, 8)
    ),
    "residual dense": lambda base: stack(base, mean(), modules.Dense(WIDTH, 8, use_residual=True)),
    "layer norm and dropout": lambda base: stack(
        base, mean(), modules.Dropout(0.5), modules.LayerNorm(WIDTH)
    ),
    "saved dimensions": lambda base: stack(base, mean(), modules.Normalize(), truncate_dim=8),
    "lower case": lambda base: stack(base, mean(), encoder={"do_lower_case": True}),
    "cut on the left": lambda base: stack(
        base, mean(), encoder={"processor_kwargs": {"truncation_side": "left"}}
    ),
    "adapter": lambda base: with_adapter(stack(base, modules.Pooling(WIDTH, "cls"), **PROMPT)),
    "convolution": lambda base: stack(base, convolution(), mean(), **PROMPT),
    "adapter and convolution": lambda base: with_adapter(stack(base, convolution(), mean())),
    "static": static,
    "router": router,
}


def saved(model, folder, **options):
    model.save(str(folder), create_model_card=False, **options)
    return folder


def alone(folder, texts):
    reference = SentenceTransformer(str(folder), device="cpu")
    return [reference.encode(text) for text in texts]


@pytest.mark.parametrize("name", MODELS)
def test_whatever_can_be_saved(bert, tmp_path, name):
    folder = saved(MODELS[name](bert), tmp_path)
    vectors = carpool.load(folder).predict([*TEXTS, LONG], truncate=True)
    assert vectors == close_to(alone(folder, [*TEXTS, LONG]))


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_generating_model_as_the_encoder(tiny, tmp_path, architecture):
    folder = saved(stack(tiny(architecture), modules.Pooling(48, "lasttoken")), tmp_path)
    assert carpool.load(folder).predict(TEXTS) == close_to(alone(folder, TEXTS))


@pytest.mark.parametrize("name", ["every pooling", "router"])
def test_a_text_is_refused_only_past_the_limit(bert, tmp_path, name):
    model = carpool.load(saved(MODELS[name](bert), tmp_path))
    assert model.predict(words(LIMIT - 2)) == close_to(alone(tmp_path, [words(LIMIT - 2)])[0])
    with pytest.raises(carpool.BadRequest, match=f"limit of {LIMIT}"):
        model.predict(words(LIMIT - 1))


def test_dimensions_and_normalize(bert, tmp_path):
    model = carpool.load(saved(stack(bert, mean(), modules.Normalize()), tmp_path))
    raw = stack(bert, mean()).encode("a", convert_to_tensor=True)
    assert model.predict("a", normalize=False) == close_to(raw)
    assert model.predict("a", dimensions=4) == close_to(raw[:4] / raw[:4].norm())


def test_an_adapter_in_fixed_shapes(bert, tmp_path):
    folder = saved(MODELS["adapter"](bert), tmp_path / "model")
    settings = replace(Settings(), model_id=str(folder), shapes="2x40")
    compiling.write_folder(settings, tmp_path / "compiled", "torchscript")
    assert carpool.load(tmp_path / "compiled").predict(TEXTS) == close_to(alone(folder, TEXTS))


@pytest.mark.parametrize("name", ["router", "static", "adapter", "adapter and convolution"])
def test_a_bundle_has_every_module(bert, tmp_path, name):
    folder = saved(MODELS[name](bert), tmp_path / "model")
    for place, content in model_files(Settings(model_id=str(folder))).items():
        path = tmp_path / "bundle" / place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    assert carpool.load(tmp_path / "bundle").predict(TEXTS) == close_to(alone(folder, TEXTS))


def test_pickles_and_code_need_the_operators_consent(bert, tmp_path):
    model = stack(bert, mean(), modules.Dense(WIDTH, 8))
    folder = saved(model, tmp_path)
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(model[2].state_dict(), folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(carpool.SetupError, match="allow_pickle=true"):
        carpool.load(folder)
    assert carpool.load(folder, allow_pickle=True).predict("a") == close_to(model.encode("a"))

    listed = json.loads((folder / "modules.json").read_text())
    listed[1]["type"] = "own_code.Pooling"
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(carpool.SetupError, match=r"own_code\.Pooling.*trust_remote_code=true"):
        carpool.load(folder, allow_pickle=True)


def test_one_bad_input_fails_the_request_only_if_the_operator_says_so(bert):
    body = {"input": ["hi", words(400)]}
    (lenient,) = replies(load_service(bert), body)
    good, bad = json.loads(lenient.body)["data"]
    assert (lenient.status, len(good["embedding"]), bad["embedding"]) == (200, WIDTH, None)

    strict, other = replies(load_service(bert, strict_embeddings=True), body, {"input": ["hi"]})
    assert (strict.status, other.status) == (400, 200)
    assert json.loads(strict.body)["error"]["message"].startswith("input 1: the input has")
