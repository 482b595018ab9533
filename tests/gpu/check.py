"""Runs the GPU checks, then the benchmark."""

import json
import logging
import sys
import unittest

import torch

from carpool_deploy.bench.workloads import WORKLOADS
from gpu import benchmark

TARGETS = {
    "one stream, share of measured bandwidth (at least 0.6)": lambda f: f["share_of_bandwidth"],
    "8 prompts against one, in time (at most 1.2)": lambda f: f["eight_prompts_vs_one"],
    "mixed against the padded call (at least 4)": lambda f: f["vs_padded"]["mixed"],
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, make test runs what can be checked on a CPU.")
    logging.basicConfig(level=logging.INFO)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, flush=True)
    checks = unittest.defaultTestLoader.loadTestsFromNames(
        ["gpu.portable_checks", "gpu.cuda_checks"]
    )
    passed = unittest.TextTestRunner(verbosity=2).run(checks).wasSuccessful()
    figures = benchmark.measure(benchmark.LLAMA_2_7B, WORKLOADS.values())
    print(json.dumps(figures, indent=2))
    for name, read in TARGETS.items():
        print(f"{name}: {read(figures):.2f}", flush=True)
    print("vLLM:", json.dumps(benchmark.vllm_rates(), indent=2))
    sys.exit(not passed)
