"""Random numbers that depend only on a row's key and a token's id, never on the batch."""

from torch import Tensor

# SplitMix64's constants, as signed integers. Tensor arithmetic wraps around.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 23  # With half a step added, float32 still holds every value strictly inside (0, 1).


def gumbel_noise(keys: Tensor, tokens: Tensor) -> Tensor:
    state = tokens * _STRIDE + keys[:, None]
    for shift, multiplier in _ROUNDS:
        state = state.bitwise_xor_(_shift_right(state, shift)).mul_(multiplier)
    uniform = _shift_right(state, 64 - _BITS).float().add_(0.5).div_(2**_BITS)
    return uniform.log_().neg_().log_().neg_()


def _shift_right(state: Tensor, bits: int) -> Tensor:
    """Fills with zeros, where `>>` would copy the sign."""
    return (state >> bits).bitwise_and_(2 ** (64 - bits) - 1)
