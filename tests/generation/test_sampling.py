import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

import carpool
from carpool.plans.sampling import SamplingFilters, SamplingMetadata
from carpool.runner.sampler import filtered_scores, sample
from support.in_process import shared_model
from support.oracle import token_ids

VOCAB = 60
SAMPLINGS = st.builds(
    SamplingFilters,
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 7, 50]),
    top_p=st.sampled_from([1e-9, 0.31, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.6]),
    typical_p=st.sampled_from([0.2, 0.9, 1.0]),
    min_kept=st.sampled_from([1, 1, 3]),
)


def logits(rows, seed=0):
    return 2 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(seed))


def transformers_distribution(row, s):
    kept = {"min_tokens_to_keep": s.min_kept}
    warpers = [
        TemperatureLogitsWarper(s.temperature),
        s.top_k and TopKLogitsWarper(s.top_k, **kept),
        s.top_p < 1 and TopPLogitsWarper(s.top_p, **kept),
        s.min_p and MinPLogitsWarper(s.min_p, **kept),
        s.typical_p < 1 and TypicalLogitsWarper(s.typical_p, **kept),
    ]
    scores = row[None]
    for warper in filter(None, warpers):
        scores = warper(None, scores)
    return scores[0].softmax(dim=-1)


@settings(max_examples=200)
@given(st.lists(SAMPLINGS, min_size=1, max_size=5), st.integers(0, 999))
def test_each_row_has_the_distribution_that_transformers_gives_it(samplings, seed):
    rows = logits(len(samplings), seed)
    scores, tokens = filtered_scores(rows.clone(), samplings)
    ours = torch.zeros_like(rows).scatter(1, tokens, scores.softmax(dim=-1))
    theirs = torch.stack(list(map(transformers_distribution, rows, samplings)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("sampling", [SamplingFilters(), SamplingFilters(1.5, top_k=20, top_p=0.9)])
def test_draws_follow_the_distribution(sampling):
    count, row = 40_000, logits(1)
    picks = sample(
        row.repeat(count, 1), [SamplingMetadata(sampling, noise_key=key) for key in range(count)]
    )
    seen = torch.tensor([pick.token for (pick,) in picks]).bincount(minlength=VOCAB)
    expected = transformers_distribution(row[0], sampling) * count
    possible = expected > 0
    assert seen[~possible].sum() == 0
    chi_squared, freedom = ((seen - expected) ** 2 / expected)[possible].sum(), possible.sum() - 1
    assert chi_squared < freedom + 4 * math.sqrt(2 * freedom)


@settings(max_examples=150)
@given(
    st.lists(SAMPLINGS, min_size=1, max_size=5), st.integers(0, 999), st.sampled_from([60, 1500])
)
def test_the_native_kernel_draws_the_same_tokens(samplings, seed, vocab):
    draws = [
        SamplingMetadata(s, noise_key=(seed - key) << 50) for s in samplings for key in range(8)
    ]
    rows = 3 * torch.randn(len(draws), vocab, generator=torch.Generator().manual_seed(seed))
    rows[::2, ::3] = -math.inf
    ours, plain = (sample(rows.clone(), draws, kernel) for kernel in ("native", "torch"))
    assert [pick.token for (pick,) in ours] == [pick.token for (pick,) in plain]


@pytest.mark.parametrize("kernel", ["torch", "native"])
def test_nan_in_one_row_is_only_that_rows_problem(kernel):
    rows = logits(3)
    rows[1, 5] = math.nan
    best = rows.argmax(dim=-1).tolist()
    first, second, third = sample(
        rows,
        [
            SamplingMetadata(),
            SamplingMetadata(SamplingFilters(top_p=0.5)),
            SamplingMetadata(with_logprob=True),
        ],
        kernel,
    )
    assert (first[0].token, second, third[0].token) == (best[0], None, best[2])


SEEDED = [
    {"seed": 1, "do_sample": True},
    {"seed": 1, "temperature": 1.3, "top_k": 0},
    {"seed": 2**64 - 1, "top_p": 0.8, "top_k": 0, "repetition_penalty": 1.2},
    {"seed": -3, "top_k": 9, "min_p": 0.1, "typical_p": 0.9},
    {"seed": 4, "do_sample": True, "num_return_sequences": 3},
    {"seed": 5, "do_sample": True, "num_beams": 3, "num_return_sequences": 2},
]


def texts(result):
    return [one["generated_text"] for one in (result if isinstance(result, list) else [result])]


@pytest.mark.parametrize(
    "path", [{}, {"packing": False}, {"kv_cache_mb": 0.06}, {"native_kernels": False}]
)
def test_a_seeded_input_repeats_in_any_company_and_on_every_path(tiny, path):
    alone = [texts(shared_model(tiny()).generate("seeded", **options)) for options in SEEDED]
    company = [{"do_sample": True}, {}, {"temperature": 0.2, "top_k": 200}]
    crowded = carpool.load(tiny(), **path).generate(
        ["other"] * len(company) + ["seeded"] * len(SEEDED), company + SEEDED
    )
    assert [texts(result) for result in crowded[len(company) :]] == alone
    everything = [text for group in alone for text in group]
    assert len(set(everything)) == len(everything)


def test_unseeded_inputs_differ_and_report_the_seed_that_repeats_them(tiny):
    model = shared_model(tiny())
    model.generate("a", do_sample=True, seed=0)
    restarted = carpool.load(tiny())
    results = [m.generate("a", temperature=1.5, details=True) for m in [model] * 5 + [restarted]]
    assert len({result["generated_text"] for result in results}) == 6
    again = model.generate("a", temperature=1.5, details=True, seed=results[0]["details"]["seed"])
    assert token_ids(again) == token_ids(results[0])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "do_sample": True},
        {"temperature": 1e-40, "top_p": 1e-9},
        {"temperature": 2, "top_p": 1e-9, "top_k": 9999999},
        {"temperature": 2, "do_sample": False},
    ],
)
def test_settings_that_amount_to_greedy(tiny, options):
    extreme, plain = shared_model(tiny()).generate(["a", "a"], [options, {}])
    assert extreme == plain
