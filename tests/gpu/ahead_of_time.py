"""Compiles the kernels for GPUs that need not be present, and prints their shared memory."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from carpool.attention.base import AttentionOptions
from carpool.attention.triton_backend import attend_constants, write_constants
from carpool.kernels.triton import int8_matmul, paged_attention

TYPES = {"slots": "*i64", "tiles": "*i32", "table": "*i32", "scale": "fp32"}
TYPES |= {"weights": "*i8", "scales": "*fp32"}
TYPES |= dict.fromkeys(("rows", "inputs", "outputs", "groups"), "i32")
DTYPES = {75: torch.float16, 86: torch.bfloat16, 90: torch.bfloat16}


def shared_bytes(kernel, constants, capability):
    tensor = "*fp16" if DTYPES[capability] == torch.float16 else "*bf16"
    signature = {
        name: "constexpr"
        if name in constants
        else "i32"
        if "stride" in name
        else TYPES.get(name, tensor)
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


def most_shared_bytes(capability):
    dtype = DTYPES[capability]
    llama = attend_constants(32, 32, 128, dtype, AttentionOptions(1), is_decode=True)
    windowed = attend_constants(32, 8, 128, dtype, AttentionOptions(1, 4096, 50), is_decode=False)
    return max(
        shared_bytes(paged_attention.write_kv, write_constants(8, 128), capability),
        shared_bytes(paged_attention.attend, llama, capability),
        shared_bytes(paged_attention.attend, windowed, capability),
        shared_bytes(int8_matmul.int8_product, int8_matmul.CONSTANTS, capability),
    )


if __name__ == "__main__":
    print(json.dumps({capability: most_shared_bytes(capability) for capability in DTYPES}))
