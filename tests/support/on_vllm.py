"""What the tests of the vllm back end share. They run with `make test-vllm`."""

import psutil

from support import tiny_models
from support.servers import is_gone

# Compiling would take minutes. A short prompt must fill a block, and 32 tokens is the least.
QUICK = {"backend": "vllm", "enforce_eager": True, "block_size": 32}
QUICK |= {"kv_cache_mb": 512, "max_batch_tokens": 512}
HTTP_SUITE = [
    f"test_{name}.py"
    for name in ("client", "data_sets", "invocations", "langchain", "openai", "streaming")
]


def save_tiny_llama(folder, **changes):
    """vLLM's CPU attention takes no heads as small as the other tiny models'."""
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "num_key_value_heads": 2}
    tiny_models.save("llama", folder, **(sizes | {"initializer_range": 0.2} | changes))
    return str(folder)


def vllm_processes(pid):
    """The process that holds vLLM under `pid`, followed by its engine core and workers."""
    living = [child for child in psutil.Process(pid).children(recursive=True) if not is_gone(child)]
    leaders = [child for child in living if "backends.vllm.worker" in " ".join(child.cmdline())]
    # A test's own comes before that of a server which other tests share.
    *_, leader = [child for child in leaders if child.ppid() == pid] or leaders
    return [leader, *leader.children(recursive=True)]
