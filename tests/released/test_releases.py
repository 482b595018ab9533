"""What was written against a release keeps working, and what a release stored still opens.

Each folder here is named after a release, and was made by record.py running that release's code.
A later version may add names, flags and fields. If a test here fails, fix the code: the recordings
do not change. Only the public surface is used, so that the inside is free to move.

The recordings leave two things out. The bundle keeps only `__init__.py` of its `model/carpool`,
and the fixed-shape programs have lost the names of the source files that they were traced from.
"""

import json
import shutil
from pathlib import Path

import pytest

import carpool
import carpool_deploy
from released import observing
from released.observing import carpool_command, losses, outline, reply_to, rows_of, steady
from support.names import ROOT
from support.servers import djl_serving, serving, wait_until

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/commands.json"))
assert RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path_factory):
    """A copy of the recording, since some commands write beside what they read."""
    return shutil.copytree(request.param, tmp_path_factory.mktemp("released") / "copy")


@pytest.fixture(scope="module")
def generating(release):
    with observing.server_for("generation", release) as server:
        yield server


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_kept(then, now):
    found = losses(then, now)
    assert not found, "\n".join(found)


def assert_same_replies(server, exchanges):
    assert_kept(
        {name: exchange["reply"] for name, exchange in exchanges.items()},
        {name: reply_to(server, exchange["request"]) for name, exchange in exchanges.items()},
    )


@pytest.mark.parametrize("now", [{}, {"a": [1]}, {"a": [True, 0.5]}, {"a": [1, 0.51]}, {"a": None}])
def test_the_comparison_allows_additions_and_nothing_else(now):
    then = {"a": [1, 0.5]}
    assert not losses(then, {"a": [1, 0.50001], "b": 2})
    assert losses(then, now)


def test_python_names_and_signatures(release):
    then = recorded(release, "python")
    assert_kept(then, observing.python_names({module: list(then[module]) for module in then}))


def test_commands_and_their_flags(release):
    assert_kept(recorded(release, "commands"), observing.commands())


def test_settings_keep_their_defaults(release):
    assert_kept(recorded(release, "settings")["defaults"], observing.settings(ROOT))


def test_every_setting_is_accepted(release):
    """Settings are checked before the model is looked for, so the error tells which was wrong."""
    then = recorded(release, "settings")
    given = [(name, default or None) for name, default in then["defaults"].items()]
    given += [(name, value) for name, values in then["values"].items() for value in values]
    for name, value in given:
        with pytest.raises(carpool.SetupError, match="nowhere"):
            carpool.load(**{name: value} | {"model_id": release / "nowhere"})


@pytest.mark.parametrize("settings", [{}, {"native_kernels": False}, {"packing": False}], ids=str)
def test_seeded_answers(release, settings):
    then = recorded(release, "answers")
    cases = then["cases"]
    with carpool.load(release / "generator", dtype="float32", **settings) as model:
        now = {name: model.generate(then["prompts"], cases[name]["parameters"]) for name in cases}
    assert_kept({name: cases[name]["results"] for name in cases}, now)


def test_tasks_and_folders_of_fixed_shapes(release):
    then, now = recorded(release, "predictions"), {}
    for name, case in then.items():
        with carpool.load(release / case["model"], **case["settings"]) as model:
            result = steady(model.predict(case["inputs"], case["parameters"]))
            now[name] = case | {"task": model.task, "result": result}
    assert_kept(then, now)


def test_routes_replies_and_metrics(release, generating):
    assert_same_replies(generating, recorded(release, "replies")["generation"])


def test_embedding_replies(release):
    with observing.server_for("embedding", release) as server:
        assert_same_replies(server, recorded(release, "replies")["embedding"])


def test_the_client(release, generating):
    answers = recorded(release, "answers")
    prompts, greedy = answers["prompts"], answers["cases"]["greedy"]
    client = carpool_deploy.Client(generating.url)
    assert_kept(greedy["results"], client.predict(prompts, **greedy["parameters"]))
    *_, last = client.stream(prompts[0], greedy["parameters"])
    assert_kept(greedy["results"][0], last)
    pending = client.submit(prompts, greedy["parameters"])
    assert_kept(greedy["results"], pending.result(timeout=60))
    assert pending.output_locations[0].startswith("s3://carpool-local/")


def test_the_keywords_of_deploy(release, capsys):
    """Its signature hides them behind `**options`."""
    client = carpool_deploy.deploy(
        "released",
        dry_run=True,
        region="us-east-1",
        model_id=None,
        bundle=release / "bundle",
        settings={"max_batch_inputs": 8},
        mode="rolling",
        role="arn:aws:iam::123456789012:role/Mine",
        instance_type="ml.g5.2xlarge",
        instances=1,
        image=None,
        bucket=None,
        stage_weights=True,
        send_token=False,
        min_instances=0,
        max_instances=2,
        target_concurrency=4,
        asynchronous=True,
        subnets=["subnet-1"],
        security_groups=["sg-1"],
        network_isolation=False,
        kms_key="alias/mine",
        tags={"team": "blue"},
    )
    assert isinstance(client, carpool_deploy.Client)
    printed = capsys.readouterr().out
    for given in ("role/Mine", "ml.g5.2xlarge", "sg-1", "alias/mine", "blue"):
        assert given in printed


def test_an_edited_bundle_serves_under_djl(release):
    """Its stale `model/carpool` cannot even be imported, so any use of it would show."""
    then = recorded(release, "bundle")
    with serving("djl-dynamic", bundle=release / "bundle", max_batch_delay=1) as server:
        assert_same_replies(server, then["exchanges"])
        request = then["exchanges"]["a question"]["request"]
        assert_kept(then["DJL's metrics"], observing.djl_metrics(server, request))
        assert then["the edit logs"] in server.log


def test_bundling_again_keeps_the_edit_and_replaces_the_package(release, tmp_path):
    old, new = shutil.copytree(release / "bundle", tmp_path / "old"), tmp_path / "new"
    (old / "model" / "carpool" / "stale.py").touch()
    carpool_command("bundle", old, "-o", new)
    for name in ("model/model.py", "model/hooks.py", "model.safetensors"):
        assert (new / name).read_bytes() == (old / name).read_bytes()
    assert not (new / "model" / "carpool" / "stale.py").exists()

    then = recorded(release, "bundle")
    exchange = then["exchanges"]["a question"]
    with djl_serving(new, tmp_path / "home") as server:
        assert_kept(exchange["reply"]["body"], server.post(exchange["request"]["json"]).json())
        wait_until(lambda: then["the edit logs"] in server.log, seconds=10)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_an_interrupted_run_resumes(release, kind):
    folder = release / f"run-{kind}"
    output = folder / f"out.{kind}"
    saved = (output if output.exists() else folder / f"{output.name}.carpool-rows").read_bytes()

    carpool_command(*recorded(release, "runs")[kind], cwd=folder, status=1)  # Some rows are bad.

    first, *rest = rows_of(output)
    assert rest == rows_of(folder / f"uninterrupted.{kind}")[1:]
    # The first row was sampled without a seed, so answering it again would give other text.
    if kind == "parquet":
        assert json.dumps(first["output"], ensure_ascii=False).encode() in saved
    else:
        assert output.read_bytes().startswith(saved)


def test_tuned_settings_serve_in_the_tgi_format_behind_a_key(release):
    with observing.server_for("tuned", release) as server:
        assert_same_replies(server, recorded(release, "replies")["tuned"])
        assert "Ignoring" not in server.log


@pytest.mark.slow
def test_tuning_again_gives_every_field(release):
    then = recorded(release, "tuning/result")
    now = observing.tuning_result(shutil.copytree(release / "tuning", release / "tuning-again"))
    assert_kept(outline(then), outline(now))
    assert now["version"] >= then["version"]
