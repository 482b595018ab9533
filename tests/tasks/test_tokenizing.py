"""Only what is kept is tokenised, and it is what the whole text would have given."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer, pipeline

import carpool
from carpool.models.tokenizing import excerpt, token_ids
from carpool.tasks.text_encoder import TextEncoder
from support import tiny_encoders
from support.in_process import answers, ask, load_service
from support.names import GPT2, MINI, SMOL, T5, words
from support.samples import close_to
from support.tiny_encoders import LIMIT

PIECES = ["word", " ", " ", "\n", "the", "unbelievable", "é", "中文", "🦜", "12345", ".", "</s>"]


def awkward_texts():
    choose = random.Random(0)
    mixed = ["".join(choose.choices(PIECES, k=size)) for size in (0, 3, 20, 40, 700, 1500)]
    runs = [unit * count for unit in "a1= 中" for count in (2000, 2001)]
    return [*mixed, *runs, "a" * 3000 + " b" * 400, " " * 3000 + "late" + " " * 3000]


@pytest.mark.parametrize("name", [MINI, GPT2, SMOL, T5])
def test_an_excerpt_has_the_tokens_of_the_whole_text(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    for text in awkward_texts():
        whole = token_ids(tokenizer, text)
        assert excerpt(tokenizer, text, 30).ids[:30] == whole[:30]
        assert excerpt(tokenizer, text, 30, from_end=True).ids[-30:] == whole[-30:]


@pytest.mark.parametrize("name", [MINI, T5])
@pytest.mark.parametrize("limit", [32, 33])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(name, limit):
    reference = AutoTokenizer.from_pretrained(name)
    encoder = TextEncoder(AutoTokenizer.from_pretrained(name))
    texts = [words(count) for count in (0, 3, 14, 15, 40, 41, 170, 171)]
    for first in texts:
        for second in texts:
            expected = reference(
                [first], [second], truncation=True, max_length=limit, return_token_type_ids=True
            )
            pair = [encoder.tokenize(first, limit), encoder.tokenize(second, limit)]
            ids, types = encoder.join(pair, limit)
            assert ([ids], [types]) == (expected["input_ids"], expected["token_type_ids"])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = {0: "contradiction", 1: "entailment"}
    folder = tmp_path_factory.mktemp("classifier")
    return tiny_encoders.save_bert(folder, "BertForSequenceClassification", id2label=labels)


@pytest.fixture
def characters_read(monkeypatch):
    """The length of each text that a tokenizer is given."""
    from transformers import PreTrainedTokenizerFast

    lengths, encode = [], PreTrainedTokenizerFast._encode_plus

    def counting(tokenizer, text, *arguments, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, *arguments, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", counting)
    return lengths


@pytest.mark.parametrize(
    ("task", "wrap", "parameters"),
    [
        ("text-classification", lambda text: text, {}),
        ("embedding", lambda text: text, {}),
        ("reranking", lambda text: {"query": text, "texts": ["a", "b"] * 20}, {}),
        ("zero-shot-classification", lambda text: text, {"candidate_labels": ["a", "b"] * 20}),
    ],
)
def test_a_huge_text_is_read_once_and_only_to_the_limit(
    classifier, characters_read, task, wrap, parameters
):
    model = carpool.load(classifier, task=task, truncate=True)
    expected = model.predict(wrap(words(LIMIT)), **parameters)
    characters_read.clear()
    result = model.predict(wrap(words(199_000)), **parameters)
    assert sum(characters_read) < 3000
    if task == "zero-shot-classification":
        result, expected = result["scores"], expected["scores"]
    assert result == close_to(expected)


def test_a_huge_prompt_is_read_only_to_the_limit(tiny, characters_read):
    model, prompt = carpool.load(tiny()), "<s>" + words(3000) + "end"
    ids = AutoTokenizer.from_pretrained(tiny()).encode(prompt)
    characters_read.clear()
    whole, cut = answers(model._service, ask([ids], truncate=True), ask([prompt], truncate=True))
    assert cut == whole
    assert sum(characters_read) < 3000


def test_threads_can_share_a_task(classifier):
    task = load_service(classifier, task="text-classification").engine._task
    options = task.read_options({"truncate": True})
    items = ["a", words(3000), [words(50), words(60)]] * 100

    def features(item):
        return task.encode(item, options).items[0].features

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(features, items)) == list(map(features, items))
    assert task.tokenizer.backend_tokenizer.truncation is None


@pytest.mark.parametrize(
    "task", ["text-classification", "token-classification", "feature-extraction"]
)
def test_a_token_beyond_the_embedding_is_refused_and_never_pads(tmp_path, task):
    tokenizer = tiny_encoders.word_pieces()
    tokenizer.add_special_tokens({"pad_token": "[NEW]"})
    name = "BertForTokenClassification" if "token" in task else "BertForSequenceClassification"
    folder = tiny_encoders.save_bert(tmp_path, name, tokenizer, pad_token_id=None)
    texts = ["a", "a b c"]
    service = load_service(folder, task=task)
    bad, good = answers(service, ask("hi [NEW]"), ask(texts))
    assert (bad["code"], '"[NEW]"' in bad["error"]) == (400, True)
    plain = pipeline(task, folder)
    assert good == close_to([plain([text])[0] for text in texts])
    assert service.engine.executor.may_pad == (task != "feature-extraction")
