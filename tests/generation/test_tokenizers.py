"""Tokenizers that know more than their model's config does."""

import shutil

import pytest

from support import tiny_models
from support.in_process import answers, ask, events, load_service, replies, shared_service

MESSAGES = [{"role": "user", "content": "Hi"}]
TURN_END = "<unk>"


@pytest.mark.parametrize("named_in", ["eos_token", "chat_template"])
def test_a_chat_ends_at_a_token_that_only_the_tokenizer_names(tiny, tmp_path, named_in):
    tokenizer = tiny_models.tokenizer()
    if named_in == "eos_token":
        tokenizer.eos_token = TURN_END
    else:
        tokenizer.chat_template = tokenizer.chat_template.replace("\n", f"{TURN_END}\n")
    tokenizer.save_pretrained(shutil.copytree(tiny(), tmp_path / "model"))
    favoured = {"logit_bias": {tokenizer.convert_tokens_to_ids(TURN_END): 100}, "max_tokens": 5}
    bodies = {"messages": MESSAGES, **favoured}, {"prompt": "Hi", **favoured}
    chat, completion = answers(load_service(str(tmp_path / "model")), *bodies)
    assert (chat["choices"][0]["finish_reason"], chat["usage"]["completion_tokens"]) == ("stop", 1)
    # A plain prompt goes on, as it does in transformers.
    assert completion["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_token_beyond_the_embedding_is_refused(tiny, tmp_path, name):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(shutil.copytree(tiny(name), tmp_path / "model"))
    chat = {"messages": [{"role": "user", "content": "[PAD]"}]}
    good = ask(["hi", "a longer one"])
    got = replies(load_service(str(tmp_path / "model")), ask("hi [PAD]"), chat, good)
    assert [reply.status for reply in got] == [400, 400, 200]
    assert "[PAD]" in got[0].body
    assert got[2].body == replies(shared_service(tiny(name)), good)[0].body


def test_streamed_offsets_are_those_of_the_whole_reply(tiny):
    body = {"prompt": ["a", "b c"], "logprobs": 1, "max_tokens": 6}
    whole, streamed = replies(shared_service(tiny()), body, body | {"stream": True})
    chunks = [event["choices"][0] for event in events(streamed.body)]
    for choice in events(whole.body)[0]["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        offsets = [offset for chunk in own for offset in chunk["logprobs"]["text_offset"]]
        assert offsets == choice["logprobs"]["text_offset"]
        assert offsets[-1] > 0
