"""Chooses tokens for many rows at once, each under its own parameters."""

import math
from collections.abc import Hashable, Iterator
from typing import Literal

import torch
from torch import Tensor

from carpool.kernels.cpu.sampling import sample_tokens
from carpool.plans.sampling import LEAST_LOGPROB, SampledToken, SampledTokens, SamplingMetadata
from carpool.platform.devices import DeviceTimer, upload
from carpool.runner.beam_candidates import beam_candidates
from carpool.runner.filters import cost_class, filtered_scores
from carpool.runner.noise import gumbel_noise
from carpool.runner.penalties import SeenTokens, apply_penalties
from carpool.runner.ranking import largest

SamplerKernel = Literal["torch", "native", "triton"]
Rows = dict[int, SamplingMetadata]

# torch's filters make some 50 bytes for each score, so they take this many rows at a time.
_FILTERED_ROWS = 32
_ON_KERNEL = "on the kernel"


class PendingTokens:
    """The sampler's results, on their way to the host in one copy."""

    def __init__(
        self, per_token: list[Tensor], per_row: list[Tensor], sampling: list[SamplingMetadata]
    ) -> None:
        self._rows, self._tokens = per_token[:2]
        self._sampling = sampling
        token_table = torch.stack([column.float() for column in per_token])
        row_table = torch.cat([columns.float() for columns in per_row], dim=1)
        self._shapes = token_table.shape, row_table.shape
        both = torch.cat([token_table.flatten(), row_table.flatten()])
        self._on_host = both.to("cpu", non_blocking=True)

    def on_device(self) -> Tensor:
        """Returns each row's token, for the next pass. It means nothing for a beam's rows."""
        by_row = self._tokens.new_zeros(len(self._sampling))
        return by_row.index_copy_(0, self._rows, self._tokens.clamp(min=0))

    def read(self) -> list[SampledTokens]:
        """The device must have finished."""
        flat = self._on_host.split([shape.numel() for shape in self._shapes])
        token_table, row_table = map(torch.reshape, flat, self._shapes)
        sampling, by_row = self._sampling, row_table.tolist()
        results: list[SampledTokens] = [[] if is_finite else None for is_finite, *_ in by_row]
        rows, tokens = token_table[:2].long().tolist()
        for row, token, score, logprob in zip(rows, tokens, *token_table[2:].tolist(), strict=True):
            if (result := results[row]) is None or not -math.inf < score < math.inf:
                continue
            if sampling[row].with_logprob:
                alternatives = _alternatives(by_row[row][1:], sampling[row].num_alternatives)
                result += [SampledToken(token, score, max(logprob, LEAST_LOGPROB), alternatives)]
            else:
                result += [SampledToken(token, score)]
        return results


def sample(
    logits: Tensor, sampling: list[SamplingMetadata], kernel: SamplerKernel = "torch"
) -> list[SampledTokens]:
    timer = DeviceTimer(logits.device)
    pending = start_sampling(logits, sampling, kernel, SeenTokens())
    timer.stop()
    timer.wait()
    return pending.read()


def start_sampling(
    logits: Tensor, sampling: list[SamplingMetadata], kernel: SamplerKernel, seen: SeenTokens
) -> PendingTokens:
    """Queues the work, and never waits for the device. It may overwrite the logits."""
    scores = logits.float()
    is_finite = scores.amax(dim=-1).isfinite()  # A NaN anywhere in a row makes its maximum NaN.
    logprobs = None
    if detailed := [own for own in sampling if own.with_logprob or own.beam_group]:
        logprobs = _log_softmax(scores, kernel)
        if beam_rows := [row for row, own in enumerate(sampling) if own.beam_group]:
            index = upload(beam_rows, scores.device)
            scores.index_copy_(0, index, logprobs[index])
    apply_penalties(scores, sampling, seen)

    chosen = [
        _sample_group(scores, rows, kernel if key == _ON_KERNEL else "torch")
        for key, rows in _groups(sampling, has_kernel=kernel != "torch")
    ]
    rows, tokens, token_scores = (torch.cat(column) for column in zip(*chosen, strict=True))
    per_token = [rows, tokens, token_scores, token_scores]
    per_row = [is_finite[:, None]]
    if logprobs is not None:
        per_token[-1] = logprobs[rows, tokens.clamp(min=0)]
        top = logprobs.topk(max([own.num_alternatives for own in detailed]))
        per_row += [top.indices, top.values]
    return PendingTokens(per_token, per_row, sampling)


def _log_softmax(scores: Tensor, kernel: SamplerKernel) -> Tensor:
    if kernel != "triton":
        return scores.log_softmax(dim=-1)
    from carpool.kernels.triton.sampling import log_softmax

    logprobs: Tensor = log_softmax(scores)
    return logprobs


def _groups(sampling: list[SamplingMetadata], has_kernel: bool) -> Iterator[tuple[Hashable, Rows]]:
    """Yields the rows that are sampled together."""
    groups: dict[Hashable, Rows] = {}
    for row, own in enumerate(sampling):
        key: Hashable
        if own.beam_group:
            key = own.beam_group, own.filters
        elif not own.filters:
            key = "greedy"
        elif has_kernel and own.filters.min_kept == 1:
            key = _ON_KERNEL
        else:
            key = cost_class(own.filters)
            if len(groups.get(key, ())) == _FILTERED_ROWS:
                yield key, groups.pop(key)
        if key not in groups:
            groups[key] = {}
        groups[key][row] = own
    yield from groups.items()


def _sample_group(
    scores: Tensor, rows: Rows, kernel: SamplerKernel
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each chosen token's row, id and score. A score that is not finite means no token."""
    index = upload(list(rows), scores.device)
    if kernel != "torch":
        tokens = _sample_on_kernel(scores, rows, kernel)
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


def _sample_on_kernel(scores: Tensor, rows: Rows, kernel: SamplerKernel) -> Tensor:
    if kernel == "native":
        return sample_tokens(scores, rows)
    from carpool.kernels.triton import sampling

    tokens: Tensor = sampling.sample_tokens(scores, rows)
    return tokens


def _alternatives(top: list[float], count: int) -> tuple[tuple[int, float], ...]:
    """`top` has the likeliest tokens, and then as many log-probabilities."""
    logprobs = top[len(top) // 2 :]
    return tuple((int(top[n]), max(logprobs[n], LEAST_LOGPROB)) for n in range(count))
