"""Each text task against its reference, alone and in a mixed batch."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import (
    AutoConfig,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

import carpool
from carpool.protocol.wire import RawRequest
from support import tiny_models
from support.in_process import answers, ask, finish, replies, shared_model, shared_service, submit
from support.names import MINI, NER, SQUAD, SST2, words
from support.oracle import oracle
from support.samples import close_to

TEXTS = [
    "good",
    "Anna Müller lives in Berlin and works for Siemens.",
    "nothing",
    words(40) + "Paris",
]
CONTEXT = "Carpool batches requests. It was written in Python and runs on DJL Serving in Berlin."


def assert_matches(model, inputs, expected, **parameters):
    assert model.predict(inputs, **parameters) == close_to(expected)
    assert [model.predict([item], **parameters)[0] for item in inputs] == close_to(expected)


@pytest.mark.parametrize(
    "options", [{}, {"top_k": None}, {"top_k": 5, "function_to_apply": "sigmoid"}]
)
def test_text_classification(options):
    plain, pair = pipeline("text-classification", SST2), {"text": "a", "text_pair": "bad day"}
    expected = [plain([item], **options)[0] for item in [*TEXTS, pair]]
    assert_matches(shared_model(SST2), [*TEXTS, pair], expected, **options)


def test_pairs_batches_and_top_k_keep_their_nesting():
    bodies = ["a", "b"], [["a", "b"]], {"text": "a", "text_pair": "b"}, {"text": "a"}
    bodies += ask("a", top_k=None), ask(["a"], top_k=5)
    two, (as_list,), as_object, single, every, (capped,) = answers(shared_service(SST2), *bodies)
    assert (len(two), as_list, single) == (2, close_to(as_object), close_to(two[0]))
    assert (len(every), capped) == (2, close_to(every))


def test_bad_and_long_inputs_hurt_only_themselves():
    long = "Awful. " + words(2000)
    bodies = ask("good"), ask([1, None]), ask(long), ask(long, truncation=True), ask("a", top_q=1)
    last = RawRequest(b"{"), ask("bad")
    got = replies(shared_service(SST2), *bodies, {"messages": []}, ask("a", stream=True), *last)
    assert [reply.status for reply in got] == [200, 400, 400, 200, 400, 400, 400, 400, 200]
    assert "limit of 512" in got[2].body
    (kept_start,) = pipeline("text-classification", SST2)(long, truncation=True)
    assert json.loads(got[3].body) == close_to(kept_start)


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_a_decoder_with_no_pad_token(tmp_path, problem):
    sizes = {"vocab_size": 260, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = AutoConfig.for_model("gpt2", num_labels=3, problem_type=problem, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tokenizer = tiny_models.tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path)
    texts, plain = ["a", "b c d", "ends with</s>"], pipeline("text-classification", str(tmp_path))
    expected = [plain([text], top_k=None)[0] for text in texts]
    assert_matches(carpool.load(tmp_path), texts, expected, top_k=None)


@pytest.mark.parametrize("strategy", ["none", "simple", "average"])
def test_token_classification(strategy):
    plain = pipeline("token-classification", NER, aggregation_strategy=strategy)
    expected = list(map(plain, TEXTS))
    assert (bool(expected[1]), expected[2]) == (True, [])
    assert_matches(shared_model(NER), TEXTS, expected, aggregation_strategy=strategy)


def test_an_entity_past_512_tokens_is_found():
    text = words(700) + "in Berlin"
    (entity,) = shared_model(NER).predict(text)
    assert (text[entity["start"] : entity["end"]], entity["index"]) == ("Berlin", 702)


def plain_answer(question, context):
    tokenizer = AutoTokenizer.from_pretrained(SQUAD)
    encoding = tokenizer(question, context, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        output = AutoModelForQuestionAnswering.from_pretrained(SQUAD)(**encoding)
    allowed = torch.tensor([n == 0 or part == 1 for n, part in enumerate(encoding.sequence_ids())])
    starts, ends = (side[0].masked_fill(~allowed, -1e4).softmax(0) for side in output[:2])
    first, last = int(starts.argmax()), int(ends.argmax())
    start, end = encoding.token_to_chars(first).start, encoding.token_to_chars(last).end
    score = float(starts[first] * ends[last])
    return {"score": score, "start": start, "end": end, "answer": context[start:end]}


def test_question_answering():
    items = [
        {"question": "Which language?", "context": CONTEXT},
        {"question": "In which city does it run?", "context": words(9) + CONTEXT},
    ]
    expected = [plain_answer(**item) for item in items]
    assert [answer["answer"] for answer in expected] == ["Python", "Berlin"]
    assert_matches(shared_model(SQUAD), items, expected)
    far = {"question": "In which city does it run?", "context": words(900) + CONTEXT}
    tiny = {"question": "Age?", "context": " 1 "}
    found, (few,) = answers(shared_service(SQUAD), far, ask([tiny], top_k=3))
    assert far["context"][found["start"] : found["end"]].endswith("Berlin")
    assert [answer["answer"] for answer in few] == ["1"]
    assert answers(shared_service(SQUAD), ask([tiny], top_k=3)) == close_to([[few]])


def test_zero_shot_rows_of_all_callers_share_a_pass():
    name, labels = "facebook/bart-large-mnli", ["travel", "cooking", "{politics}"]
    service, plain = carpool.load(name)._service, pipeline("zero-shot-classification", name)
    asked = [("I fly to Rome", False), ("Boil the pasta first", True)]
    requests = [submit(service, ask(t, candidate_labels=labels, multi_label=m)) for t, m in asked]
    assert len(finish(service)) == 1
    for request, (text, multi_label) in zip(requests, asked, strict=True):
        assert request.jobs[0].result == close_to(plain(text, labels, multi_label=multi_label))


def test_fill_mask():
    name = "distilbert/distilbert-base-uncased"
    texts = ["Paris is the [MASK] of France.", "[MASK] and [MASK]", words(9) + "[MASK]"]
    model, plain = carpool.load(name), pipeline("fill-mask", name)
    assert_matches(model, texts, [plain(text, top_k=3) for text in texts], top_k=3)
    with pytest.raises(carpool.BadRequest, match=r"has no \[MASK\]"):
        model.predict("no mask")
    with pytest.raises(carpool.BadRequest, match="is over 1000"):
        model.predict("[MASK] " * 11, top_k=100)


def test_a_small_input_cannot_grow_into_a_huge_one():
    item = {"question": "a b c d", "context": words(20_000)}
    with pytest.raises(carpool.BadRequest, match="10000"):
        shared_model(SQUAD).predict(item, max_seq_len=8)


def test_embeddings():
    texts = ["hi", words(100), words(20) + "end"]
    assert_matches(shared_model(MINI), texts, SentenceTransformer(MINI).encode(texts))
    cut = shared_model(MINI).predict(words(400), truncate=True)
    assert cut == close_to(SentenceTransformer(MINI).encode(words(400)))
    refused, served = replies(shared_service(MINI), ask(["a"] * 5000), ask("hi"))
    assert (refused.status, served.status) == (413, 200)
    assert "max_queued_inputs" in refused.body


def test_reranking():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where does Anna live?"
    scores = CrossEncoder(name).predict([(query, text) for text in TEXTS]).tolist()
    ranking = [{"index": n, "score": scores[n]} for n in sorted(range(4), key=lambda n: -scores[n])]
    inputs = [{"query": query, "texts": TEXTS}, [query, TEXTS[0]]]
    assert_matches(carpool.load(name), inputs, [ranking, {"score": scores[0]}])


@pytest.mark.parametrize(
    ("task", "key", "configured"),
    [
        ("summarization", "summary_text", "summarization"),
        ("translation", "translation_text", "translation_en_to_de"),
    ],
)
def test_summarisation_and_translation(task, key, configured):
    name, texts = "google-t5/t5-small", ["The house is small.", CONTEXT]
    options = dict(oracle(name).model.config.task_specific_params[configured])
    prefix = options.pop("prefix")
    expected = [{key: oracle(name).text(prefix + text, **options)} for text in texts]
    assert carpool.load(name, task=task).predict(texts) == expected


def test_any_other_pipeline():
    plain, model = (
        pipeline("feature-extraction", MINI),
        carpool.load(MINI, task="feature-extraction"),
    )
    texts = ["a b", "c d", "e"]
    assert_matches(model, texts, list(map(plain, texts)))
    with pytest.raises(carpool.BadRequest, match="unknown parameter"):
        model.predict("a", tokenize_kwargs={})
    with pytest.raises(carpool.SetupError, match='did you mean "fill-mask"'):
        carpool.load(MINI, task="fillmask")


@pytest.mark.parametrize(
    ("name", "item"),
    [
        (SST2, "good"),
        (NER, "I live in Berlin"),
        (SQUAD, {"question": "Which language?", "context": CONTEXT}),
    ],
)
def test_bfloat16_is_near_float32(name, item):
    result = carpool.load(name, dtype="bf16").predict(item)
    assert result == close_to(shared_model(name).predict(item), tolerance=0.03)
