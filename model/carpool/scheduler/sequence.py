"""The unit that schedulers deal in."""

from dataclasses import dataclass, field


@dataclass
class Row:
    tokens: list[int]
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    """Names for the contents of this row's full blocks, worked out as they are needed."""
    salt: str = ""
    """Only rows with the same salt share blocks."""


@dataclass(eq=False)
class Sequence:
    """One growing text: a single row, or the equally long rows of a beam search."""

    request_id: int
    rows: list[Row]
    max_length: int
    width: int = 1
    """The most rows it will have."""
    source: list[int] = field(default_factory=list)
    """The prompt of an encoder-decoder model, whose rows hold only the decoder's tokens."""
    num_computed_tokens: int = 0
    """Tokens per row that the model has seen. There is no other notion of prefill or decode."""

    @property
    def length(self) -> int:
        return len(self.rows[0].tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.length - self.num_computed_tokens
