"""What Carpool costs on top of vLLM: in this process, and through DJL if that is on PATH."""

import shutil
import statistics
from contextlib import ExitStack
from functools import partial

from carpool.api import Model
from carpool.errors import SetupError
from carpool.models.checkpoint import Checkpoint
from carpool.service.service import Service
from carpool_deploy.bench import over_http
from carpool_deploy.bench.peers.process import Entry, start_peers
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.timing import bench_settings, timed
from carpool_deploy.bench.workloads import Contender, Item, Workload
from carpool_deploy.local_server import LocalServer
from carpool_deploy.terminal import STDERR_DESCRIPTOR

_BARE = "bare_vllm"
_SHARED_SETTINGS = {"backend", "dtype", "kv_cache_mb", "model_id", "speculation"}


def measure(overrides: dict[str, object], workloads: list[Workload], runs: int) -> Figures:
    settings = bench_settings(overrides | {"backend": "vllm"})
    if extra := sorted(settings.changed().keys() - _SHARED_SETTINGS):
        raise SetupError(f"--vllm runs both sides at vLLM's defaults; leave {extra[0]} unset")
    checkpoint = Checkpoint.find(settings)
    vocabulary = checkpoint.config().get_text_config().vocab_size
    with ExitStack() as stack:
        service = Service.load(settings)
        stack.callback(service.close)
        ours: dict[str, Contender] = {"in_process": partial(_generate, service)}
        if shutil.which("djl-serving"):
            flags = [f"--set={key}={value}" for key, value in settings.changed().items()]
            server = stack.enter_context(LocalServer("--djl", *flags, output=STDERR_DESCRIPTOR))
            ours["through_djl"] = over_http.contender(server.url)
        entry = Entry("vllm", settings.dtype)
        (peer,) = stack.enter_context(start_peers(checkpoint.location, [entry]))
        contenders = {_BARE: lambda items: sum(map(len, peer.generate(items))), **ours}
        rows = {each.name: _compare(contenders, each, runs, vocabulary) for each in workloads}
    return {"model": settings.model_name, "workloads": rows}


def _generate(service: Service, items: list[Item]) -> int:
    """It asks for no details, since bare vLLM computes no log-probabilities either."""
    before = service.metrics.generated_tokens
    lengths = [{"max_new_tokens": item.new_tokens} for item in items]
    prompts = [item.prompt for item in items]
    Model(service).generate(prompts, lengths, do_sample=False, ignore_eos=True)
    return service.metrics.generated_tokens - before


def _compare(
    contenders: dict[str, Contender], workload: Workload, runs: int, vocabulary: int
) -> dict[str, float]:
    """A ratio is the median of the rounds' own, since the machine's speed drifts between them."""
    for contender in contenders.values():
        contender(workload.items(vocabulary))
    rounds = [
        {name: timed(name, each, workload, vocabulary) for name, each in contenders.items()}
        for _ in range(runs)
    ]
    figures = {
        name: workload.output_tokens / statistics.median(seconds[name] for seconds in rounds)
        for name in contenders
    }
    return figures | {
        f"vs_bare_{name}": statistics.median(seconds[_BARE] / seconds[name] for seconds in rounds)
        for name in contenders
        if name != _BARE
    }
