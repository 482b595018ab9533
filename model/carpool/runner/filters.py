"""Temperature, top-k, top-p, min-p and typical-p, for many rows at once."""

import math

import torch
from torch import Tensor

from carpool.plans.sampling import SamplingFilters
from carpool.platform.devices import upload
from carpool.runner.ranking import largest, sort_descending

# Rows with a top_k up to this are filtered on their top tokens only.
_NARROW_TOP_K = 1024


def cost_class(filters: SamplingFilters) -> str:
    """Rows are filtered in groups of like cost, so that none pays for the filters of another."""
    if 0 < filters.top_k <= _NARROW_TOP_K:
        return "narrow"
    if _only_scales(filters):
        return "unsorted"
    return "sorted twice" if filters.typical_p < 1 else "sorted"


def _only_scales(filters: SamplingFilters) -> bool:
    return filters == SamplingFilters(filters.temperature, min_kept=filters.min_kept)


def filtered_scores(scores: Tensor, settings: list[SamplingFilters]) -> tuple[Tensor, Tensor]:
    """Returns the scores after temperature and the filters, and each column's token."""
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
    if scores.is_cpu and width > _NARROW_TOP_K:  # On a GPU, counting would mean a wait.
        kept = max(1, int((scores > -math.inf).sum(dim=-1).max()))
        scores, tokens, may_drop = scores[:, :kept], tokens[:, :kept], may_drop[:, :kept]
    if any(s.typical_p < 1 for s in settings):
        scores.masked_fill_(_atypical(scores, typical_p, may_drop) & (typical_p < 1), -math.inf)
    return scores, tokens


def _atypical(scores: Tensor, mass: Tensor, may_drop: Tensor) -> Tensor:
    """Marks the tokens outside the `mass` whose surprise is nearest the row's entropy."""
    logprobs = scores.log_softmax(dim=-1)
    probabilities = logprobs.exp()
    entropy = -(logprobs * probabilities).nansum(dim=-1, keepdim=True)
    nearness, order = sort_descending(-(logprobs + entropy).abs())
    reached = probabilities.gather(1, order).cumsum(dim=-1)
    last = (reached < mass).sum(dim=-1, keepdim=True).clamp(max=scores.shape[1] - 1)
    dropped = (nearness < nearness.gather(1, last)) & may_drop
    return dropped.scatter(1, order, dropped)
