"""Shows that memory follows the batch, not the size of a request."""

from functools import partial

from carpool.platform import resources
from carpool.platform.units import MIB
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.timing import bench_settings, carpool_contender, load
from carpool_deploy.bench.workloads import Workload

_PROMPT_COUNTS = (50, 500)
_SHAPE = (400, 30)


def measure(overrides: dict[str, object]) -> Figures:
    settings = bench_settings(overrides)
    peaks = {}
    with load(settings) as model:
        for count in _PROMPT_COUNTS:
            workload = Workload(f"{count} prompts", [_SHAPE] * count)
            _, peak = resources.resident_memory(partial(carpool_contender(model), workload.items()))
            peaks[workload.name] = peak / MIB
    fewest = next(iter(peaks.values()))
    return {
        "model": settings.model_name,
        "measure": "peak resident memory",
        "workloads": {
            name: {"MiB": peak, "vs_fewest": peak / fewest} for name, peak in peaks.items()
        },
    }
