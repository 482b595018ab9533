"""Checks for a GPU that also run in Triton's interpreter, with graphs replayed eagerly."""

import random
import unittest
from itertools import pairwise

import torch

from carpool.attention.base import AttentionOptions
from carpool.attention.batch import PackedBatch
from carpool.attention.kv_cache import KvCache
from carpool.attention.torch_backend import TorchAttentionBackend
from carpool.attention.triton_backend import TritonAttentionBackend
from carpool.layers.int8_linear import Int8Linear
from carpool.plans.blocks import blocks_for
from carpool.plans.forward import PackedPlan, Span
from carpool.runner.cuda_graphs import bucket_sizes
from gpu.driving import DEVICE, build_runner, generate, random_model

TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
TINY |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
SMALL_BATCHES = {"kv_cache_mb": 1, "max_batch_inputs": 6, "max_batch_tokens": 24}

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}
if DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
    TOLERANCES[torch.bfloat16] = 5e-2  # The interpreter has no bfloat16.


class Kernels(unittest.TestCase):
    def test_against_the_portable_attention(self):
        shapes = [  # heads, KV heads, head size, window, softcap
            (2, 2, 128, None, None),
            (9, 3, 64, None, None),
            (7, 1, 80, 20, None),
            (4, 2, 8, 1, 5.0),
            (2, 1, 256, 70, 30.0),
        ]
        for dtype in TOLERANCES:
            for *sizes, window, softcap in shapes:
                with self.subTest(dtype=dtype, sizes=sizes):
                    self.compare(dtype, *sizes, AttentionOptions(sizes[2] ** -0.5, window, softcap))

    def test_int8_against_widened_weights(self):
        torch.manual_seed(0)
        for dtype, tolerance in TOLERANCES.items():
            for rows, inputs, outputs in [(1, 64, 64), (19, 100, 70)]:
                with self.subTest(dtype=dtype, rows=rows):
                    hidden, weight, bias = (
                        (torch.randn(*shape) / 4).to(DEVICE, dtype)
                        for shape in ((rows, inputs), (outputs, inputs), (outputs,))
                    )
                    expected, got = (
                        Int8Linear(weight, bias, with_triton)(hidden)
                        for with_triton in (False, True)
                    )
                    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)

    def compare(self, dtype, heads, kv_heads, head_size, options):
        # Each sequence's length after each pass: prompts, chunks beside decodes, then all decode.
        lengths = [(0, 0, 0), (1, 16, 70), (2, 49, 135), (3, 50, 136)]
        free = random.Random(0).sample(range(16), 16)
        tables = [[free.pop() for _ in range(blocks_for(end))] for end in lengths[-1]]
        pools = {TorchAttentionBackend: KvCache(16), TritonAttentionBackend: KvCache(16)}
        torch.manual_seed(0)
        for starts, ends in pairwise(lengths):
            spans = [
                Span([0] * (end - start), start, table, True)
                for start, end, table in zip(starts, ends, tables, strict=True)
            ]
            fused = torch.randn(sum(ends) - sum(starts), heads + 2 * kv_heads, head_size)
            query, key, value = fused.to(DEVICE, dtype).split([heads, kv_heads, kv_heads], dim=1)
            for pool in pools.values():
                for unwritten in () if pool.layers else pool.layer(0, key, value):
                    unwritten.fill_(float("nan"))
            expected, got = (
                kind(PackedBatch(spans, DEVICE), pool).attend(query, key, value, options)
                for kind, pool in pools.items()
            )
            tolerance = TOLERANCES[dtype]
            torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


class Graphs(unittest.TestCase):
    def test_buckets(self):
        self.assertEqual(bucket_sizes(1), [1])
        self.assertEqual(bucket_sizes(20), [1, 2, 4, 8, 16, 20])
        self.assertEqual(bucket_sizes(1000)[-3:], [192, 224, 256])

    @torch.inference_mode()
    def test_a_replay_equals_a_plain_pass_and_filler_rows_write_nothing(self):
        packed = build_runner(random_model("llama", torch.float32, **TINY), **SMALL_BATCHES).model
        tensors = [tensor for layer in packed.kv.layers for tensor in layer]
        # Large before small, so that stale rows are left in the buffers.
        for rows in (6, 5, 4, 3, 1):
            for tensor in tensors:
                tensor.normal_()
            before = [tensor.clone() for tensor in tensors]
            spans = [Span([n + 9], 30 - 5 * n, [2 * n + 1, 2 * n], True) for n in range(rows)]
            self.assertTrue(packed.graphs.covers(spans))
            replayed = packed.logits(PackedPlan(spans))
            for tensor, old in zip(tensors, before, strict=True):
                self.assertEqual((tensor != old).flatten(1).any(dim=1).sum().item(), rows)
            batch = PackedBatch(spans, DEVICE)
            plain = packed.forward(batch, TorchAttentionBackend(batch, packed.kv))
            torch.testing.assert_close(replayed, plain, atol=1e-3, rtol=1e-3)
        self.assertFalse(packed.graphs.covers([Span([1, 2], 0, [0], True)]))
        self.assertFalse(packed.graphs.covers([Span([1], 0, [0], True)] * 7))


class WholePath(unittest.TestCase):
    def test_tokens_equal_transformers_in_float32(self):
        for model_type, options in [
            ("llama", {}),
            ("mistral", {"sliding_window": 8}),
            ("gemma2", {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0}),
        ]:
            with self.subTest(model_type):
                model = random_model(model_type, torch.float32, **TINY, **options)
                choose = random.Random(0).choices
                items = [(choose(range(1, 128), k=k), n) for k, n in ((1, 9), (30, 3), (14, 6))]
                expected = [plain_tokens(model, *item) for item in items]
                runner = build_runner(model, **SMALL_BATCHES)
                self.assertLessEqual({"triton_attention", "cuda_graphs"}, {*runner.info.speedups})
                self.assertEqual(generate(runner, items), expected)


def plain_tokens(model, prompt, count):
    ids = torch.tensor([prompt], device=DEVICE)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
    return output[0, len(prompt) :].tolist()
