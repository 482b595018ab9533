"""Has a release write each of its stored formats, and notes what it answers."""

import ast
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import processors

import carpool
import carpool_deploy
from released import calls, observing
from released.observing import carpool_command
from support import tiny_models
from support.servers import CARPOOL, serving, wait_until

HOOKS = """import carpool


def preprocess(body):
    if "question" not in body:
        raise carpool.BadRequest("send a question")
    return {"inputs": f"Q: {body['question']}\\nA:"}


def postprocess(reply, body):
    return {"question": body["question"], "answer": reply["generated_text"]}
"""
RUN_LINE = "    host.run(jobs)\n"
EDIT = '    print(f"My own edit saw {len(jobs)} jobs at {list(offsets)}", flush=True)\n'
EDIT_LOGS = "My own edit saw 1 jobs at [0, 1]"
ENCODERS = {
    "classifier": ("SequenceClassification", ["negative", "positive"]),
    "entailer": ("SequenceClassification", ["contradiction", "entailment"]),
    "reranker": ("SequenceClassification", ["score"]),
    "tagger": ("TokenClassification", ["B-PER", "I-PER"]),
    "reader": ("QuestionAnswering", ["start", "end"]),
    "filler": ("MaskedLM", ["a", "b"]),
}
UNSEEDED = {"temperature": 2}
ROUNDS = 12
# The prompts of a run repeat, since each new one is another chance of a near tie.
DISTINCT = 3
# This moves the logits several times as far as float32's rounding does.
NUDGE = 5e-6


def record(checkout, release):
    assert Path(carpool.__file__).resolve().is_relative_to(checkout)

    def save(name, value):
        (release / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")

    (release / "ruff.toml").write_text('exclude = ["*"] # These files stay as they were written.\n')
    save_generator(release / "generator")
    for name, (head, labels) in ENCODERS.items():
        save_encoder(release / name, head, labels)
    save("python", observing.python_names(exports(checkout)))
    save("commands", observing.commands())
    save("settings", {"defaults": observing.settings(checkout), "values": calls.SETTING_SPELLINGS})
    for kind in ("export", "torchscript"):
        compile_shapes(release, kind)
    save("predictions", predictions(release))
    save("answers", answers(release))
    save("tuning/result", tune(release / "tuning"))
    save("replies", replies(release))
    save("bundle", bundle(release))
    save("runs", interrupted_runs(release))
    refuse_near_ties(release)
    refuse_local_paths(release, [checkout, release, sys.prefix, sys.base_prefix, Path.home()])


def save_generator(folder):
    tiny_models.save("llama", folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = tiny_models.tokenizer()
    for token in range(tiny_models.VOCAB):
        # Stray bytes all read as U+FFFD, so an answer made of them would hide a change.
        if not re.fullmatch("[ -~]", tokenizer.decode(token)):
            model.lm_head.weight.data[token] *= 0.1
    model.save_pretrained(folder)


def save_encoder(folder, head, labels):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 1), ("</s>", 2)]
    )
    tokenizer.chat_template = None
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=tiny_models.CONTEXT,
        initializer_range=0.5,
        id2label=dict(enumerate(labels)),
        label2id={label: number for number, label in enumerate(labels)},
    )
    torch.manual_seed(0)
    getattr(transformers, f"BertFor{head}")(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def exports(checkout):
    found = {"carpool": [*carpool.__all__], "carpool_deploy": [*carpool_deploy.__all__]}
    found["carpool.djl"] = ["Host", "start"]
    for node in ast.walk(ast.parse((checkout / "model" / "model.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("carpool."):
            found.setdefault(node.module, []).extend(alias.name for alias in node.names)
    return found


def compile_shapes(release, kind):
    arguments = ["--model=classifier", "--set=shapes=2x16", f"--format={kind}"]
    carpool_command("compile", *arguments, "-o", f"shapes-{kind}", cwd=release)
    for program in (release / f"shapes-{kind}").glob("*.pt*"):
        remove_source_locations(program)


def remove_source_locations(program):
    """torch notes the file that each operation came from, and uses that only in error messages."""
    with zipfile.ZipFile(program) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(program, "w") as archive:
        for name, content in members.items():
            if name.endswith(".json"):
                content = re.sub(rb'File \\"/[^"]*/', rb'File \\"', content)
            if not name.endswith(".debug_pkl"):
                archive.writestr(name, content)


def predictions(release):
    found = {}
    for name, (folder, settings, inputs, parameters) in calls.PREDICTIONS.items():
        with carpool.load(release / folder, **settings) as model:
            found[name] = {
                "model": folder,
                "settings": settings,
                "task": model.task,
                "inputs": inputs,
                "parameters": parameters,
                "result": observing.steady(model.predict(inputs, parameters)),
            }
    return found


def answers(release):
    cases = {}
    with carpool.load(release / "generator", dtype="float32") as model:
        for name, own in calls.GENERATION_PARAMETERS.items():
            parameters = {"max_new_tokens": 16} | own
            results = model.generate(calls.PROMPTS, parameters)
            cases[name] = {"parameters": parameters, "results": results}
    return {"prompts": calls.PROMPTS, "cases": cases}


def tune(folder):
    folder.mkdir()
    (folder / "sample.txt").write_text("".join(f"{prompt}\n" for prompt in calls.PROMPTS))
    result = observing.tuning_result(folder)
    (folder / "tune.html").unlink()
    return result


def exchanges(server, requests):
    return {
        name: {"request": request, "reply": observing.reply_to(server, request)}
        for name, request in requests.items()
    }


def replies(release):
    found = {}
    for kind, requests in (
        ("generation", calls.GENERATION),
        ("embedding", calls.EMBEDDING),
        ("tuned", calls.TGI_WITH_A_KEY),
    ):
        with observing.server_for(kind, release) as server:
            found[kind] = exchanges(server, requests)
    return found


def bundle(release):
    """Makes a bundle, edits its `model.py` as a user would, and bundles that again."""
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "first")
        length = "--set=default_max_new_tokens=6"
        carpool_command("bundle", "--model=generator", length, "-o", first, cwd=release)
        handler = first / "model" / "model.py"
        assert RUN_LINE in handler.read_text()
        handler.write_text(handler.read_text().replace(RUN_LINE, EDIT + RUN_LINE))
        (first / "model" / "hooks.py").write_text(HOOKS)
        carpool_command("bundle", first, "-o", release / "bundle")
    package = release / "bundle" / "model" / "carpool"
    for path in package.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != "__init__.py":
            path.unlink()
    with serving("djl-dynamic", bundle=release / "bundle", max_batch_delay=1) as server:
        found = {"exchanges": exchanges(server, calls.BUNDLE), "the edit logs": EDIT_LOGS}
        found["DJL's metrics"] = observing.djl_metrics(server, calls.BUNDLE["a question"])
        assert EDIT_LOGS in server.log
    for folder in list(release.rglob("__pycache__")):
        shutil.rmtree(folder)
    return found


def json_lines():
    lines = [json.dumps({"id": 0, "inputs": "First", "parameters": UNSEEDED})]
    for n in [*range(DISTINCT)] * (ROUNDS // DISTINCT):
        lines += [
            f'{{"id": {n}.10, "inputs": "Row {n}", "more": {{"big": 1e3, "list": [null, true]}}}}',
            f'{{"inputs": "Caf\\u00e9 naïve {n}", "parameters": {{"top_k": 5, "seed": {n}}}}}',
            "",
            f'"A bare string {n}"',
            '{"id": "cut short", "inputs": ',
            f'{{"id": 12345678901234567890{n}, "inputs": ""}}',
            f'{{"id": "no input {n}"}}\r',
        ]
    return "\n".join(lines)


def spreadsheet():
    rows = ["\ufeffA title;;", "Id;Review;parameters", '0;First;"{""temperature"": 2}"']
    for n in [*range(DISTINCT)] * (ROUNDS // DISTINCT):
        rows += [
            f'00{n};"Two\r\nlines; ""quoted"" {n}";',
            ";;",
            f'=SUM({n});Café {n};"{{""top_k"": 5, ""seed"": {n}}}"',
            f"{n}.10;A short row",
            f"{n};Too;many;cells",
            f'{n};A 5" nail;;;',
        ]
    return "\r\n".join(rows) + "\r\n"


def json_array():
    items = [{"id": 0, "inputs": "First", "parameters": UNSEEDED}]
    items += [
        {"id": n, "inputs": f"Row {n % DISTINCT}" if n % 5 else ""} for n in range(1, 4 * ROUNDS)
    ]
    return json.dumps(items, indent=1)


def interrupted_runs(release):
    runs = {}
    for kind, source, text, options in (
        ("jsonl", "in.jsonl", json_lines(), []),
        ("csv", "in.csv", spreadsheet(), ["--template=Say: {review}"]),
        ("parquet", "in.json", json_array(), []),
    ):
        folder = release / f"run-{kind}"
        folder.mkdir()
        (folder / source).write_bytes(text.encode())
        arguments = ["run", source, "--model=../generator", "--param=max_new_tokens=60", *options]
        carpool_command(*arguments, "-o", f"uninterrupted.{kind}", cwd=folder, status=1)
        (folder / f"uninterrupted.{kind}.carpool").unlink()
        runs[kind] = [*arguments, "-o", f"out.{kind}"]
        kill_midway(runs[kind], folder / f"out.{kind}.carpool")
    return runs


def kill_midway(arguments, state_file):
    def rows_saved():
        return json.loads(state_file.read_bytes())["rows"] if state_file.exists() else 0

    # One token to a pass makes the run slow enough to be caught.
    command = [*CARPOOL, *arguments, "--set=max_batch_inputs=1", "--set=max_batch_tokens=1"]
    with subprocess.Popen(command, cwd=state_file.parent) as process:
        try:
            wait_until(lambda: rows_saved() >= 7)
        finally:
            process.kill()
    assert rows_saved() < 3 * ROUNDS, "the run was too quick; raise ROUNDS"


def refuse_near_ties(release):
    """Another CPU rounds differently, so no answer may change when the weights barely do."""

    def stored(name):
        return json.loads((release / f"{name}.json").read_text())

    for nudge in (NUDGE, -NUDGE):
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(release, Path(scratch, "copy"))
            nudge_weights(copy / "generator" / "model.safetensors", nudge)
            found = observing.losses(stored("answers"), answers(copy))
            with observing.server_for("generation", copy) as server:
                now = exchanges(server, calls.GENERATION)
            found += observing.losses(stored("replies")["generation"], now)
            for kind, arguments in stored("runs").items():
                folder = copy / f"run-{kind}"
                carpool_command(*arguments, "--overwrite", cwd=folder, status=1)
                then = observing.rows_of(folder / f"uninterrupted.{kind}")
                found += observing.losses(then[1:], observing.rows_of(folder / f"out.{kind}")[1:])
        assert not found, f"choose another prompt or seed for these: {found}"


def nudge_weights(file, size):
    torch.manual_seed(0)
    weights = safetensors.torch.load(file.read_bytes())
    for name in sorted(weights):
        weights[name] = weights[name] * (1 + size * torch.randn_like(weights[name]))
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def refuse_local_paths(release, paths):
    for file in filter(Path.is_file, release.rglob("*")):
        content = file.read_bytes()
        for path in paths:
            assert str(path).encode() not in content, f"{file} names {path}"
