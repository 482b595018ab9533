import io
import threading

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image
from transformers import pipeline

import carpool
from carpool.errors import TooBig
from carpool.protocol.wire import RawRequest
from carpool.settings import Settings
from carpool.tasks.audio import read_audio
from support.in_process import (
    answers,
    ask,
    finish,
    load_service,
    shared_model,
    shared_service,
    submit,
)
from support.names import RESNET
from support.samples import b64, close_to, file_of, picture, speech


def test_pictures_of_every_mode():
    files = [file_of(picture(n, mode=mode)) for n, mode in enumerate(["RGB", "L", "RGBA", "CMYK"])]
    files.append(file_of(picture(size=(1, 1))))
    plain = pipeline("image-classification", RESNET)
    expected = [plain(Image.open(io.BytesIO(file))) for file in files]
    (reply,) = answers(shared_service(RESNET), {"instances": list(map(b64, files))})
    assert reply == {"predictions": close_to(expected)}
    best = carpool.load(RESNET, dtype="bf16").predict(files[0])[0]
    assert best["score"] == pytest.approx(expected[0][0]["score"], abs=0.05)


def test_every_way_to_send_a_picture():
    file, turned = file_of(picture()), Image.Exif()
    turned[0x0112] = 3  # Upside down, as a phone notes it
    encoded = b64(file)["b64"]
    *enveloped, raw, as_url, upright = answers(
        shared_service(RESNET),
        {"instances": [b64(file)]},
        {"instances": [{"data": b64(file)}]},
        RawRequest(file, "image/png"),
        ask(f"data:image/png;base64,{encoded}"),
        RawRequest(file_of(picture().rotate(180), exif=turned), "application/x-image"),
    )
    expected = close_to(shared_model(RESNET).predict(picture()))
    assert [*(reply["predictions"][0] for reply in enveloped), raw, as_url, upright] == [
        expected
    ] * 5


def test_bad_pictures_hurt_only_themselves(tmp_path):
    file = file_of(picture())
    (tmp_path / "real.png").write_bytes(file)
    bad = {
        "not valid base64": {"b64": b64(file)["b64"][:-3]},
        "damaged": b64(file[:200]),
        "none of JPEG": b64(b"%!PS-Adobe-3.0 EPSF-3.0"),
        "max_image_pixels": b64(file_of(Image.new("1", (9000, 9000)))),
        "100 times the other": b64(file_of(Image.new("1", (1, 9000)))),
        "paths are not opened": str(tmp_path / "real.png"),
        "URLs and paths": "http://127.0.0.1:9/picture.png",
    }
    ((*errors, good),) = answers(shared_service(RESNET), ask([*bad.values(), b64(file)]))
    assert [
        text for text, error in zip(bad, errors, strict=True) if text not in error["error"]
    ] == []
    assert len(good) == 5


@pytest.mark.parametrize(("cap", "passes"), [({}, [6]), ({"max_batch_inputs": 4}, [4, 2])])
def test_three_requests_of_two_images(cap, passes):
    service = load_service(RESNET, **cap)
    for first in (0, 2, 4):
        submit(service, {"instances": [b64(file_of(picture(n))) for n in (first, first + 1)]})
    assert list(map(len, finish(service))) == passes


def test_a_cpu_pass_holds_few_pictures():
    service = load_service(RESNET)
    submit(service, ask([b64(file_of(picture(n))) for n in range(10)]))
    assert max(map(len, finish(service))) <= 8


def test_the_next_pictures_are_decoded_during_a_pass(monkeypatch):
    service = load_service(RESNET, max_batch_inputs=1)
    task, executor = service.engine._task, service.engine.executor
    encode, run = task.encode, executor.run
    pass_began, decoded = threading.Event(), []

    def slow_encode(item, options):
        if item.size == (9, 9):
            decoded.append(pass_began.wait(30))
        return encode(item, options)

    monkeypatch.setattr(task, "encode", slow_encode)
    monkeypatch.setattr(executor, "run", lambda *arguments: pass_began.set() or run(*arguments))
    carpool.Model(service).predict([picture(), picture(size=(9, 9))])
    assert decoded == [True]


def test_object_detection():
    name = "facebook/detr-resnet-50"
    images = [picture(0, (400, 60)), picture(1, (400, 60)), picture(2, (60, 400))]
    plain, model = pipeline("object-detection", name), carpool.load(name, max_batch_tokens=2048)
    expected = [plain(image, threshold=0.02) for image in images]
    assert any(expected)
    assert model.predict(images, threshold=0.02) == close_to(expected)
    assert max(len(step["inputs"]) for step in model._service.metrics.timeline()) == 2


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
@pytest.mark.slow("openai/whisper-tiny")
def test_speech_recognition(name, caplog):
    files = [speech("hello world"), speech("the weather is very good today")] * 2
    plain, service = pipeline("automatic-speech-recognition", name), load_service(name)
    clips = [soundfile.read(io.BytesIO(file), dtype="float32") for file in files[:2]]
    expected = [plain(soxr.resample(samples, rate, 16_000)) for samples, rate in clips] * 2
    bodies = [RawRequest(file, "audio/wav") for file in [*files, b"noise"]]
    *results, bad = answers(service, *bodies)
    assert (results, bad["code"]) == (expected, 400)
    assert "WORLD" in results[0]["text"].upper() or "GOOD" in results[1]["text"].upper()
    assert "one by one" not in caplog.text


def test_a_small_file_of_very_long_audio_is_refused():
    file = io.BytesIO()
    soundfile.write(file, np.zeros(8000 * 601, np.int16), 8000, format="FLAC")
    with pytest.raises(TooBig, match="max_audio_seconds"):
        read_audio(file.getvalue(), 16_000, Settings())


def test_any_other_pipeline_gets_decoded_pictures_and_no_paths(tmp_path):
    name, images = "facebook/dinov2-small", [picture(0), picture(1)]
    model, plain = carpool.load(name), pipeline("image-feature-extraction", name)
    assert model.predict(images, pool=True) == close_to(
        [plain(image, pool=True) for image in images]
    )
    images[0].save(tmp_path / "real.png")
    for item in (str(tmp_path / "real.png"), {"image": str(tmp_path / "real.png")}):
        with pytest.raises(carpool.BadRequest, match="paths are not opened"):
            model.predict(item)
