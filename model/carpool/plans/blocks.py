"""The unit of KV memory, on which the scheduler and the attention back ends agree."""

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
