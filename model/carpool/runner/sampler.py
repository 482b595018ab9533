"""Chooses tokens for many rows at once, each under its own parameters."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from carpool.kernels.cpu.sampling import sample_tokens
from carpool.plans.sampling import LEAST_LOGPROB, SampledToken, SampledTokens, SamplingMetadata
from carpool.platform.devices import upload
from carpool.runner.beam_candidates import beam_candidates
from carpool.runner.filters import cost_class, filtered_scores
from carpool.runner.noise import gumbel_noise
from carpool.runner.penalties import apply_penalties
from carpool.runner.ranking import largest

_NATIVE = "native"


def sample(
    logits: Tensor, sampling: list[SamplingMetadata], natively: bool = False
) -> list[SampledTokens]:
    scores = logits.float()
    is_finite = scores.amax(dim=-1).isfinite()  # A NaN anywhere in a row makes its maximum NaN.
    logprobs = None
    if any(own.with_logprob or own.beam_group for own in sampling):
        logprobs = scores.log_softmax(dim=-1)
        if beam_rows := [row for row, own in enumerate(sampling) if own.beam_group]:
            index = upload(beam_rows, scores.device)
            scores.index_copy_(0, index, logprobs[index])
    apply_penalties(scores, sampling)

    groups: dict[Hashable, dict[int, SamplingMetadata]] = {}
    for row, own in enumerate(sampling):
        groups.setdefault(_group_key(own, natively), {})[row] = own
    chosen = [_sample_group(scores, rows, key == _NATIVE) for key, rows in groups.items()]
    rows, tokens, token_scores = (torch.cat(column) for column in zip(*chosen, strict=True))

    per_token = [rows, tokens, token_scores, token_scores]
    per_row = [is_finite[:, None]]
    if logprobs is not None:
        per_token[-1] = logprobs[rows, tokens.clamp(min=0)]
        top = logprobs.topk(max(own.num_alternatives for own in sampling))
        per_row += [top.indices, top.values]
    token_table = torch.stack([column.float() for column in per_token], dim=1)
    row_table = torch.cat([columns.float() for columns in per_row], dim=1)
    # Both tables go to the host in one copy, which on a GPU is the step's only wait.
    both = torch.cat([token_table.flatten(), row_table.flatten()]).cpu()
    token_values, row_values = both.split([token_table.numel(), row_table.numel()])
    return _read_tables(
        token_values.view(token_table.shape).tolist(),
        row_values.view(row_table.shape).tolist(),
        sampling,
    )


def _group_key(metadata: SamplingMetadata, natively: bool) -> Hashable:
    """Rows with the same key are sampled together."""
    if metadata.beam_group:
        return metadata.beam_group, metadata.filters
    if not metadata.filters:
        return "greedy"
    is_native = natively and metadata.filters.min_kept == 1
    return _NATIVE if is_native else cost_class(metadata.filters)


def _sample_group(
    scores: Tensor, rows: dict[int, SamplingMetadata], natively: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each chosen token's row, id and score. A score that is not finite means no token."""
    index = upload(list(rows), scores.device)
    if natively:
        tokens = sample_tokens(scores, rows)
        return index, tokens, torch.where(tokens < 0, -math.inf, 0.0)
    if len(rows) < len(scores):
        scores = scores[index]
    sampling = list(rows.values())
    if beam_group := sampling[0].beam_group:
        places, tokens, scores = beam_candidates(scores, sampling, beam_group)
        return index[places], tokens, scores
    if filters := [own.filters for own in sampling if own.filters]:
        # The best score after Gumbel noise is a draw from the distribution.
        scores, tokens = filtered_scores(scores, filters)
        keys = upload([own.noise_key for own in sampling], scores.device)
        best, columns = largest(scores + gumbel_noise(keys, tokens), 1)
        return index, tokens.gather(1, columns).flatten(), best.flatten()
    best, tokens = largest(scores, 1)
    return index, tokens.flatten(), best.flatten()


def _read_tables(
    token_table: list[list[float]], row_table: list[list[float]], sampling: list[SamplingMetadata]
) -> list[SampledTokens]:
    results: list[SampledTokens] = [[] if is_finite else None for is_finite, *_ in row_table]
    alternatives = [
        _alternatives(top, own.num_alternatives)
        for (_, *top), own in zip(row_table, sampling, strict=True)
    ]
    for row_value, token, score, logprob in token_table:
        row = int(row_value)
        if (result := results[row]) is not None and math.isfinite(score):
            reported = max(logprob, LEAST_LOGPROB) if sampling[row].with_logprob else None
            result.append(SampledToken(int(token), score, reported, alternatives[row]))
    return results


def _alternatives(top: list[float], count: int) -> tuple[tuple[int, float], ...]:
    """`top` has the likeliest tokens, and then as many log-probabilities."""
    logprobs = top[len(top) // 2 :]
    return tuple((int(top[n]), max(logprobs[n], LEAST_LOGPROB)) for n in range(count))
