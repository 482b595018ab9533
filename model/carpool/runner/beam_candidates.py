"""Chooses among the continuations of all a search's beams, so that few reach Python."""

import math

import torch
from torch import Tensor

from carpool.plans.sampling import BeamGroup, SamplingMetadata
from carpool.platform.devices import upload
from carpool.runner.filters import filtered_scores
from carpool.runner.noise import gumbel_noise
from carpool.runner.ranking import largest

# Stop strings end beams too, and only Python can tell which. So it gets some candidates to spare.
_KEPT_PER_BEAM = 4


def beam_candidates(
    scores: Tensor, sampling: list[SamplingMetadata], group: BeamGroup
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the rows of one or more searches that are alike, one search after another.

    Returns each candidate's row, token and score. One that does not count has minus infinity.
    """
    device, vocab_size = scores.device, scores.shape[1]
    tokens = torch.arange(vocab_size, device=device).expand_as(scores)
    filters = [own.filters for own in sampling if own.filters]
    if filters:
        scores, tokens = filtered_scores(scores, filters)
    if group.renormalises:
        scores = scores.log_softmax(dim=-1)
    ranked = scores
    if filters:  # The top of the noisy scores is a draw without replacement.
        ranked = scores + gumbel_noise(upload([own.noise_key for own in sampling], device), tokens)

    # Each row offers its best, and each search takes the best of its rows' offers.
    ranked, columns = largest(ranked, min(group.num_candidates, ranked.shape[1]))
    num_offers = columns.shape[1]
    num_searches = len(sampling) // group.num_rows
    beam_scores = upload([own.beam_score for own in sampling], device, torch.float64)
    totals = (ranked + beam_scores[:, None]).view(num_searches, -1)
    chosen = totals.topk(min(group.num_candidates, totals.shape[1])).indices
    first_rows = torch.arange(num_searches, device=device)[:, None] * group.num_rows
    rows = first_rows + chosen // num_offers
    columns = columns.view(num_searches, -1).gather(1, chosen)

    order = (scores[rows, columns] + beam_scores[rows]).argsort(descending=True, stable=True)
    rows, columns = rows.gather(1, order), columns.gather(1, order)
    tokens, scores = tokens[rows, columns], scores[rows, columns]

    # An end token counts only among the first `width`. The others move up to fill its place.
    is_end = torch.zeros(vocab_size, dtype=torch.bool, device=device)
    is_end.index_fill_(0, upload(group.end_tokens, device, torch.long), True)
    is_dropped = is_end[tokens] & (torch.arange(tokens.shape[1], device=device) >= group.width)
    scores = scores.masked_fill(is_dropped, -math.inf)
    kept = is_dropped.int().argsort(stable=True)[:, : _KEPT_PER_BEAM * group.width]
    return (
        rows.gather(1, kept).flatten(),
        tokens.gather(1, kept).flatten(),
        scores.gather(1, kept).flatten(),
    )
