"""An adapter on a one-pass model gives what peft gives."""

import io

import pytest
import soundfile
import soxr
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import pipeline

import carpool
from support import tiny_encoders
from support.samples import close_to, picture, speech

TEXTS = ["a word", "another longer text"]


def adapt(base, class_name, folder, loading=None, **lora):
    """Saves a random adapter, and returns the model with peft's layers in it, unmerged."""
    torch.manual_seed(1)
    model = getattr(transformers, class_name).from_pretrained(base, **(loading or {}))
    adapted = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **lora)).eval()
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.get_base_model()


@pytest.mark.parametrize(
    ("base_class", "tuned_class", "task_type", "task"),
    [
        ("BertForPreTraining", "BertForSequenceClassification", "SEQ_CLS", "text-classification"),
        ("BertForMaskedLM", "BertForTokenClassification", "TOKEN_CLS", "token-classification"),
        (
            "BertForSequenceClassification",
            "BertForSequenceClassification",
            "SEQ_CLS",
            "text-classification",
        ),
    ],
)
def test_the_adapter_supplies_a_head_with_its_own_labels(
    tmp_path, base_class, tuned_class, task_type, task
):
    base, folder = tiny_encoders.save_bert(tmp_path / "base", base_class), tmp_path / "adapter"
    loading = {"num_labels": 3, "ignore_mismatched_sizes": True}
    tuned = adapt(base, tuned_class, folder, loading, task_type=task_type, target_modules=["value"])
    expected = pipeline(task, tuned, tokenizer=base)(TEXTS)
    assert carpool.load(folder).predict(TEXTS) == close_to(expected)

    tuned.config.id2label = {0: "bad", 1: "fair", 2: "good"}
    tuned.config.save_pretrained(folder)
    named = pipeline(task, tuned, tokenizer=base)(TEXTS)
    assert carpool.load(folder).predict(TEXTS) == close_to(named) != close_to(expected)


def test_a_classifier_on_a_masked_distilbert(tmp_path):
    tokenizer = tiny_encoders.word_pieces()
    sizes = {"vocab_size": len(tokenizer), "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    base = tiny_encoders.save(
        tmp_path / "base", "DistilBertForMaskedLM", "distilbert", tokenizer, **sizes
    )
    lora = {"task_type": "SEQ_CLS", "target_modules": ["v_lin"]}
    tuned = adapt(base, "DistilBertForSequenceClassification", tmp_path / "adapter", **lora)
    expected = pipeline("text-classification", tuned, tokenizer=base)(TEXTS)
    assert carpool.load(tmp_path / "adapter").predict(TEXTS) == close_to(expected)


def test_a_masked_model_whose_tied_embedding_is_adapted(tmp_path):
    base = tiny_encoders.save_bert(tmp_path / "base", "BertForMaskedLM")
    tuned = adapt(base, "BertForMaskedLM", tmp_path / "adapter", target_modules=["word_embeddings"])
    expected = pipeline("fill-mask", tuned, tokenizer=base)("a [MASK]")
    assert carpool.load(tmp_path / "adapter").predict("a [MASK]") == close_to(expected)


@pytest.mark.parametrize(
    ("task", "class_name", "loading", "heads", "options"),
    [
        (
            "image-classification",
            "ViTForImageClassification",
            {"num_labels": 6, "ignore_mismatched_sizes": True},
            ["classifier"],
            {},
        ),
        ("image-feature-extraction", "ViTModel", {}, None, {}),
        ("object-detection", "YolosForObjectDetection", {}, None, {"threshold": 0.0}),
    ],
)
def test_a_vision_model(tmp_path, task, class_name, loading, heads, options):
    if task == "object-detection":
        base = tiny_encoders.save_detector(tmp_path / "base")
    else:
        base = tiny_encoders.save_vit(tmp_path / "base", class_name)
    folder, image = tmp_path / "adapter", picture()
    lora = {"target_modules": r".*(value|v_proj)", "modules_to_save": heads}
    tuned = adapt(base, class_name, folder, loading, **lora)
    expected = pipeline(task, tuned, image_processor=base)(image, **options)
    result = carpool.load(folder).predict(image, **options)
    assert result == close_to(expected)
    assert result != close_to(carpool.load(base).predict(image, **options))


def test_whisper(tmp_path):
    name, file = "openai/whisper-tiny", speech("hello world")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    processor = transformers.AutoProcessor.from_pretrained(name)
    defaults = transformers.GenerationConfig.from_pretrained(name, max_length=8)
    whisper = "WhisperForConditionalGeneration"
    base = tiny_encoders.save(
        tmp_path / "base", whisper, "whisper", processor, defaults, max_target_positions=12, **sizes
    )
    tuned = adapt(base, whisper, tmp_path / "adapter", target_modules=["v_proj", "proj_out"])
    samples, rate = soundfile.read(io.BytesIO(file), dtype="float32")
    samples = soxr.resample(samples, rate, 16_000)
    plain = pipeline("automatic-speech-recognition", base)
    untuned = plain(samples)
    plain.model = tuned
    assert carpool.load(tmp_path / "adapter").predict(file) == plain(samples) != untuned


def drop_weight(path, part):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del tensors[min(name for name in tensors if part in name)]
    save_file(tensors, path)


def test_a_pipeline_with_a_weight_missing_is_refused(tmp_path):
    tiny_encoders.save_detector(tmp_path)
    drop_weight(tmp_path / "model.safetensors", "bbox_predictor")
    with pytest.raises(carpool.SetupError, match=r"lacks 1 weights .* bbox_predictor"):
        carpool.load(tmp_path)


def test_a_pooler_that_was_not_saved_is_not_made_up(tmp_path):
    model = carpool.load(tiny_encoders.save_vit(tmp_path), task="image-feature-extraction")
    assert len(model.predict(picture())[0]) == 17
    with pytest.raises(carpool.BadRequest, match="saved without one"):
        model.predict(picture(), pool=True)


@pytest.mark.parametrize("part", ["lora_B", "classifier.weight"])
def test_an_adapter_with_a_weight_missing_is_refused(tmp_path, part):
    base, folder = tiny_encoders.save_bert(tmp_path / "base"), tmp_path / "adapter"
    lora = {"task_type": "SEQ_CLS", "target_modules": ["value"]}
    adapt(base, "BertForSequenceClassification", folder, **lora)
    drop_weight(folder / "adapter_model.safetensors", part)
    with pytest.raises(carpool.SetupError, match=f"lacks 1 weights .*{part}"):
        carpool.load(folder)
