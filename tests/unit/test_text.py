from hypothesis import given
from hypothesis import strategies as st

from carpool.generation.detokenizer import Detokenizer
from carpool.generation.stop_strings import StopFilter, StopStrings

LETTERS = st.text("abc", max_size=4)


def detokenizer(decode, context):
    return Detokenizer(lambda read, new: decode([*read, *new])[len(decode([*read])) :], context)


def decode_bytes(ids):
    return bytes(ids).decode(errors="replace")


@given(st.text(max_size=5), st.text(max_size=20) | st.binary(max_size=20))
def test_pieces_join_to_the_whole_decoding(prompt, answer):
    ids = list(answer.encode() if isinstance(answer, str) else answer)
    text = detokenizer(decode_bytes, list(prompt.encode()))
    pieces = [text.add(token) for token in ids]
    assert "".join(pieces) + text.rest() == decode_bytes(ids)
    assert isinstance(answer, bytes) or "\ufffd" in answer or "\ufffd" not in "".join(pieces)


@given(st.lists(st.sampled_from(b"\xf0\x9f\xa6\x9c\xe2\xff"), min_size=60, max_size=200))
def test_a_long_run_of_broken_characters_is_decoded_in_a_short_window(ids):
    def decode(window):
        assert len(window) < 40
        return decode_bytes(window)

    text = detokenizer(decode, [])
    assert "".join(map(text.add, ids)) + text.rest() == decode_bytes(ids)


def test_a_leading_space_survives_a_tokenizer_that_strips_it():
    def decode(ids):
        return "".join(["", " one", " two"][token] for token in ids).lstrip()

    text = detokenizer(decode, [1])
    assert [text.add(token) for token in (2, 0, 1)] == [" two", "", " one"]


@given(st.lists(LETTERS, max_size=8), st.lists(LETTERS.filter(bool), max_size=3))
def test_text_ends_where_the_first_completed_stop_string_begins(pieces, stops):
    seen = expected = ""
    for piece in pieces:
        expected = seen = seen + piece
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            expected = seen[: min(starts)]
            break
    matcher = StopFilter(StopStrings(stops))
    assert "".join(map(matcher.add, pieces)) + matcher.rest() == expected
    assert matcher.found == (expected != seen)
