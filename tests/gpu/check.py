"""`make gpu-check`: runs each stage in a process of its own, and writes its figures as JSON."""

import argparse
import json
import logging
import operator
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from gpu.checkpoints import LLAMA_3_8B
from gpu.stages import NotRun, Trial, correctness, peers, ranks, speed, tuning

STAGE_SECONDS = 8 * 60
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq}
TARGETS = {
    correctness.kernels: [("failures", "==", 0)],
    correctness.at_size: [
        ("attention_error", "<=", 0.005),
        ("graphs_that_differ", "==", 0),
        ("fallbacks", "==", 0),
    ],
    correctness.generation_fault: [("noticed", "==", True)],
    correctness.task_fault: [("noticed", "==", True)],
    speed.memory: [("most_stranded_mib", "<=", 512)],
    speed.speed: [
        ("share_of_bandwidth_at_1k", ">=", 0.75),
        ("share_of_bandwidth_at_32k", ">=", 0.65),
        ("eight_prompts_against_one", "<=", 1.15),
        ("busy_share", ">=", 0.9),
    ],
    speed.invariance: [("answers_with_it_on", "==", 1), ("highest_cost", "<=", 1.15)],
    peers.peers: [("against_transformers", ">=", 2)],
    peers.vllm: [],
    tuning.tuning: [],
    ranks.captured_collectives: [("is_right", "==", True)],
    ranks.two_gpus: [("same_tokens", "==", True)],
}
STAGES = {stage.__name__: stage for stage in TARGETS}


def run_stage(name, trial):
    """Writes the stage's report, and says whether it missed no target."""
    report = {"stage": name, "torch": torch.__version__, "missed": []}
    report["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    try:
        report["figures"] = figures = STAGES[name](trial)
    except NotRun as reason:
        report["not_run"] = str(reason)
    else:
        report["missed"] = [
            f"{figure} is {figures[figure]}, and should be {sign} {bound}"
            for figure, sign, bound in TARGETS[STAGES[name]]
            if not _COMPARISONS[sign](figures[figure], bound)
        ]
    text = json.dumps(report, indent=2)
    (trial.results / f"{name}.json").write_text(text)
    print(text, flush=True)
    return not report["missed"]


def run_apart(name, trial, seconds=STAGE_SECONDS):
    """A stage that hangs or breaks the GPU takes no other with it."""
    report = trial.results / f"{name}.json"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "gpu.check", name, "--here"]
    command += ["--out", str(trial.results), "--models", str(trial.models)]
    try:
        ending = f"it exited with status {subprocess.run(command, timeout=seconds).returncode}"
    except subprocess.TimeoutExpired:
        ending = f"it took over {seconds} s"
    if not report.exists():
        report.write_text(json.dumps({"stage": name, "missed": [ending]}))
    return json.loads(report.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    models = Path(tempfile.gettempdir(), "carpool-gpu-check")
    parser.add_argument(
        "--models", type=Path, default=models, help="where 16 GB of weights are kept"
    )
    parser.add_argument("--here", action="store_true", help="run one stage in this process")
    options = parser.parse_args()
    if unknown := set(options.stages) - STAGES.keys():
        parser.error(f"there is no stage {min(unknown)}")
    if not torch.cuda.is_available():
        return "torch sees no GPU. Without one, make test runs what can be checked on a CPU."
    logging.basicConfig(level=logging.INFO)
    options.out.mkdir(parents=True, exist_ok=True)
    trial = Trial(LLAMA_3_8B, options.models, options.out)
    if options.here:
        return not run_stage(options.stages[0], trial)
    reports = [run_apart(name, trial) for name in options.stages or STAGES]
    for report in reports:
        outcome = f"not run: {report['not_run']}" if "not_run" in report else "passed"
        print(f"{report['stage']}: {'; '.join(report['missed']) or outcome}")
    return any(report["missed"] for report in reports)


if __name__ == "__main__":
    sys.exit(main())
