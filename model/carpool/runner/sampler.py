"""Chooses tokens for many rows at once, each under its own parameters."""

import math

import numpy as np
import torch
from torch import Tensor

from carpool.kernels.cpu import sampling as native
from carpool.plans.sampling import SampledToken, SampledTokens, SamplingFilters, SamplingMetadata
from carpool.platform.devices import upload
from carpool.runner.noise import gumbel_noise
from carpool.runner.ranking import largest, sort_descending

# Rows with a top_k up to this are filtered on their top tokens only.
_NARROW_TOP_K = 1024
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def sample(
    logits: Tensor, draws: list[SamplingMetadata], natively: bool = False
) -> list[SampledTokens]:
    logits = logits.float()
    is_finite = logits.amax(dim=-1).isfinite()  # A NaN anywhere in a row makes its maximum NaN.
    logprobs = None
    if any(draw.with_logprob or draw.candidates > 1 for draw in draws):
        logprobs = logits.log_softmax(dim=-1)
        if beams := [row for row, draw in enumerate(draws) if draw.candidates > 1]:
            index = upload(beams, logits.device)
            logits.index_copy_(0, index, logprobs[index])
    scores = _adjust(logits, draws)

    count = min(max(draw.candidates for draw in draws), scores.shape[1])
    # Per row and candidate: token, score, rank score, log-probability.
    table = torch.full((len(draws), count, 4), -math.inf, device=scores.device)
    groups: dict[str, list[int]] = {}
    for row, draw in enumerate(draws):
        work = "native" if natively and native.applies_to(draw) else _work_for(draw.sampling)
        groups.setdefault(work, []).append(row)
    for work, rows in groups.items():
        own = slice(None) if len(groups) == 1 else upload(rows, scores.device)
        if work == "native":
            ranked = _draw_natively(scores, {row: draws[row] for row in rows})
        else:
            choose = _greedy if work == "greedy" else _draw
            ranked = choose(scores[own], [draws[row] for row in rows], count)
        table[own, : ranked.shape[1], :3] = ranked

    columns = [is_finite[:, None].float(), table.flatten(1)]
    alternatives = max(draw.alternatives for draw in draws)
    if logprobs is not None:
        table[..., 3] = logprobs.gather(1, table[..., 0].clamp(min=0).long())
        top = logprobs.topk(alternatives)
        columns += [top.indices.float(), top.values]
    # One copy to the host, which on a GPU is the step's only wait.
    results = torch.cat(columns, dim=1).tolist()
    return [
        _picks(row, draw, count, alternatives) for row, draw in zip(results, draws, strict=True)
    ]


def _work_for(sampling: SamplingFilters | None) -> str:
    """Rows are drawn in groups, so that none pays for the filters of another."""
    if sampling is None:
        return "greedy"
    if 0 < sampling.top_k <= _NARROW_TOP_K:
        return "narrow"
    if _only_scales(sampling):
        return "unsorted"
    return "sorted twice" if sampling.typical_p < 1 else "sorted"


def _only_scales(sampling: SamplingFilters) -> bool:
    return sampling == SamplingFilters(sampling.temperature, min_kept=sampling.min_kept)


def _picks(
    row: list[float], draw: SamplingMetadata, count: int, alternatives: int
) -> SampledTokens:
    if not row[0]:
        return None
    tops = row[1 + 4 * count :]
    others = tuple(
        (int(tops[n]), max(tops[alternatives + n], _LEAST_LOGPROB))
        for n in range(draw.alternatives)
    )
    picks = []
    for start in range(1, 1 + 4 * min(count, draw.candidates), 4):
        token, score, rank_score, logprob = row[start : start + 4]
        if math.isfinite(rank_score):
            reported = max(logprob, _LEAST_LOGPROB) if draw.with_logprob else None
            picks.append(SampledToken(int(token), score, rank_score, reported, others))
    return picks


def _adjust(scores: Tensor, draws: list[SamplingMetadata]) -> Tensor:
    """Penalties, biases and masks, in place and in transformers' order."""
    device, vocab = scores.device, scores.shape[1]
    flat = scores.view(-1)
    repeated = [row * vocab + token for row, d in enumerate(draws) for token in d.repeated]
    if repeated:
        index = upload(repeated, device)
        by_row = upload([draw.repetition_penalty for draw in draws], device, torch.float32)
        penalty, seen = by_row[index // vocab], flat[index]
        flat[index] = torch.where(seen < 0, seen * penalty, seen / penalty)
    biased = [row * vocab + token for row, draw in enumerate(draws) for token in draw.bias]
    if biased:
        amounts = [amount for draw in draws for amount in draw.bias.values()]
        flat.index_add_(0, upload(biased, device), upload(amounts, device, torch.float32))
    for row, draw in enumerate(draws):
        if draw.allowed:
            bits = np.unpackbits(
                np.frombuffer(draw.allowed, np.uint8), count=vocab, bitorder="little"
            )
            scores[row].masked_fill_(upload(bits == 0, device), -math.inf)
        if draw.forced:
            scores[row].fill_(-math.inf).index_fill_(0, upload(draw.forced, device), 0)
    return scores


def _renormalise(scores: Tensor, draws: list[SamplingMetadata]) -> Tensor:
    for row, draw in enumerate(draws):
        if draw.renormalises:
            scores[row] = scores[row].log_softmax(dim=-1)
    return scores


def _greedy(scores: Tensor, draws: list[SamplingMetadata], count: int) -> Tensor:
    values, tokens = largest(_renormalise(scores, draws), count)
    return torch.stack([tokens.float(), values, values], dim=-1)


def _draw_natively(scores: Tensor, draws: dict[int, SamplingMetadata]) -> Tensor:
    """Only beams read a pick's scores, so these just say whether there is a token."""
    tokens = native.draw_tokens(scores, draws).float()
    marks = torch.where(tokens < 0, -math.inf, 0.0)
    return torch.stack([tokens, marks, marks], dim=-1)[:, None]


def _draw(scores: Tensor, draws: list[SamplingMetadata], count: int) -> Tensor:
    """The Gumbel-max trick. Its top `count` are a draw without replacement, as beams need."""
    settings = [draw.sampling for draw in draws if draw.sampling]
    scores, tokens = filtered_scores(scores, settings)
    keys = upload([draw.noise_key for draw in draws], scores.device)
    noisy = _renormalise(scores, draws) + gumbel_noise(keys, tokens)
    values, columns = largest(noisy, min(count, noisy.shape[1]))
    chosen = tokens.gather(1, columns).float()
    return torch.stack([chosen, scores.gather(1, columns), values], dim=-1)


def filtered_scores(scores: Tensor, settings: list[SamplingFilters]) -> tuple[Tensor, Tensor]:
    """Scores after temperature and the filters, and the token that each column stands for."""
    device, vocab = scores.device, scores.shape[1]
    values = [
        (
            s.temperature,
            max(s.top_k or vocab, s.min_kept),
            s.top_p,
            s.min_p,
            s.typical_p,
            s.min_kept,
        )
        for s in settings
    ]
    columns = upload(values, device, torch.float32).T.unsqueeze(-1)
    temperature, top_k, top_p, min_p, typical_p, min_kept = columns
    if all(map(_only_scales, settings)):
        return scores / temperature, torch.arange(vocab, device=device).expand_as(scores)

    width = min(vocab, max(int(row[1]) for row in values))
    scores, tokens = largest(scores, width) if width < vocab else sort_descending(scores)
    rank = torch.arange(width, device=device)
    may_drop = rank >= min_kept
    scores = (scores / temperature).masked_fill_(rank >= top_k, -math.inf)
    if any(s.top_p < 1 for s in settings):
        mass_from_here = scores.softmax(dim=-1).flip(-1).cumsum(dim=-1).flip(-1)
        scores.masked_fill_((mass_from_here <= 1 - top_p) & (top_p < 1) & may_drop, -math.inf)
    if any(s.min_p > 0 for s in settings):
        scores.masked_fill_(((scores - scores[:, :1]).exp() < min_p) & may_drop, -math.inf)
    if scores.is_cpu and width > _NARROW_TOP_K:  # On a GPU, looking would mean a wait.
        kept = max(1, int((scores > -math.inf).sum(dim=-1).max()))
        scores, tokens, may_drop = scores[:, :kept], tokens[:, :kept], may_drop[:, :kept]
    if any(s.typical_p < 1 for s in settings):
        scores.masked_fill_(_atypical(scores, typical_p, may_drop) & (typical_p < 1), -math.inf)
    return scores, tokens


def _atypical(scores: Tensor, mass: Tensor, may_drop: Tensor) -> Tensor:
    """Tokens outside the `mass` whose surprise is nearest the row's entropy."""
    logprobs = scores.log_softmax(dim=-1)
    probabilities = logprobs.exp()
    entropy = -(logprobs * probabilities).nansum(dim=-1, keepdim=True)
    nearness, order = sort_descending(-(logprobs + entropy).abs())
    reached = probabilities.gather(1, order).cumsum(dim=-1)
    last = (reached < mass).sum(dim=-1, keepdim=True).clamp(max=scores.shape[1] - 1)
    dropped = (nearness < nearness.gather(1, last)) & may_drop
    return dropped.scatter(1, order, dropped)
