"""What the recorder asks of a release. The tests read these from the recording, not from here."""

PROMPTS = ["The capital of France is", "Once", "ab ab ab ab ab ab ab"]
SHORT = {"max_new_tokens": 4}
SAMPLED = {"do_sample": True, "seed": 7, "top_k": 0}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}

GENERATION_PARAMETERS = {
    "greedy": {},
    "the default length": {"max_new_tokens": None},
    "max_length": {"max_new_tokens": None, "max_length": 32},
    "min_new_tokens": {"min_new_tokens": 5, "logit_bias": {"2": 100}},
    "min_length": {"min_length": 26, "logit_bias": {"2": 100}, "max_new_tokens": 30},
    "truncate": {"truncate": 2},
    "a distant deadline": {"deadline_ms": 600_000},
    "sampling": SAMPLED,
    "the default top_k": {"do_sample": True, "seed": 7, "temperature": 5},
    "a negative seed": SAMPLED | {"seed": -(2**63)},
    "the largest seed": SAMPLED | {"seed": 2**64 - 1},
    "temperature": SAMPLED | {"temperature": 0.6},
    "temperature turns sampling on": {"temperature": 0.8, "seed": 2},
    "top_k": SAMPLED | {"top_k": 3},
    "top_p": SAMPLED | {"top_p": 0.6},
    "min_p": SAMPLED | {"min_p": 0.3},
    "typical_p": SAMPLED | {"typical_p": 0.4},
    "every filter": SAMPLED | {"top_k": 20, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.8},
    "several samples": SAMPLED | {"num_return_sequences": 2},
    "n": SAMPLED | {"n": 2},
    "beams": {"num_beams": 3},
    "several beams returned": {"num_beams": 4, "num_return_sequences": 2},
    "beams that end": {"num_beams": 3, "logit_bias": {"2": 4}, "length_penalty": 2.0},
    "early_stopping": {"num_beams": 3, "logit_bias": {"2": 4}, "early_stopping": True},
    "repetition_penalty": {"repetition_penalty": 1.8},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
    "presence_penalty": {"presence_penalty": 2},
    "frequency_penalty": {"frequency_penalty": -1.5},
    "logit_bias": {"logit_bias": {"70": 5, "71": -100}},
    "stop": {"stop": ["e", "T"], "logit_bias": {"72": 4}},
    "stop_sequences": {"stop_sequences": ["e"], "logit_bias": {"72": 4}},
    "stop_strings": {"stop_strings": "e", "logit_bias": {"72": 4}},
    "stop_token_ids": {"stop_token_ids": [72], "logit_bias": {"72": 4}},
    "eos_token_id": {"eos_token_id": [72], "pad_token_id": 0, "logit_bias": {"72": 4}},
    "ignore_eos": {"ignore_eos": True, "logit_bias": {"2": 4}},
    "ignore_eos_token": {"ignore_eos_token": True, "logit_bias": {"2": 4}},
    "return_full_text": {"return_full_text": True},
    "cache_salt": {"cache_salt": "tenant"},
    "neutral options": {
        "best_of": 1,
        "watermark": False,
        "decoder_input_details": False,
        "use_cache": True,
        "adapter_id": None,
    },
    "a regex": {"grammar": {"type": "regex", "value": "[0-9]{4}-[0-9]{2}"}},
    "a choice": {"grammar": {"type": "choice", "value": ["yes", "no"]}},
    "a schema": {"grammar": {"type": "json", "value": CITY}, "max_new_tokens": 40},
}

SETTING_SPELLINGS = {
    "dtype": ["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"],
    "device": ["cpu", "cuda", "cuda:1"],
    "quantize": ["int8"],
    "reply_format": ["tgi", "pipeline"],
    "tensor_parallel_degree": ["2", "max"],
}


def post(body, path="/invocations", **headers):
    return {"method": "POST", "path": path, "json": body, "headers": headers}


def post_text(text, content_type):
    return {"method": "POST", "path": "/invocations", "text": text, "type": content_type}


def get(path, **headers):
    return {"method": "GET", "path": path, "headers": headers}


def inputs(value, **parameters):
    return {"inputs": value, "parameters": SHORT | parameters}


def chat(**fields):
    body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    return post(body | fields, "/v1/chat/completions")


def completion(**fields):
    return post({"model": "any", "prompt": "Once", "max_tokens": 4} | fields, "/v1/completions")


STREAM = {"stream": True}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "go", "parameters": CITY}}],
    "tool_choice": "required",
    "max_tokens": 60,
    "truncate": 100,
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
JSON_LINES = '{"inputs": "Hi", "parameters": {"max_new_tokens": 3}}\n\n"Once"\n{broken\n""\n'

GENERATION = {
    "one input": post(inputs("Once")),
    "a list": post(inputs(["Hi", "Once"])),
    "a bare list": post(["Hi", "Once"]),
    "token ids": post(inputs([[40, 41, 42]])),
    "parameters for each input": post({"inputs": ["Hi", "Yo"], "parameters": [SHORT, SAMPLED]}),
    "several returns": post(inputs("Once", n=2, **SAMPLED)),
    "details": post(inputs("Once", details=True, top_n_tokens=2, **SAMPLED)),
    "details of an end token": post(inputs("Once", details=True, logit_bias={"2": 100})),
    "details of a stop string": post(inputs("Hi", details=True, stop="e", logit_bias={"72": 99})),
    "a bad input in a list": post(inputs(["Hi", ""])),
    "plain text": post_text("Once", "text/plain"),
    "text_length": post({"text": "Once", "text_length": 12, "min_length": 10, "seed": 3}),
    "instances": post({"instances": ["Hi", "Once"]}),
    "a stream": post(inputs("Once") | STREAM),
    "a stream with details": post(inputs("Once", details=True) | STREAM),
    "a stream of a list": post(inputs(["Hi", "", "Once"]) | STREAM),
    "a stream of several returns": post(inputs("Once", n=2, **SAMPLED) | STREAM),
    "a stream of beams": post(inputs("Once", num_beams=2) | STREAM),
    "a stream of events": post(inputs("Once") | STREAM, Accept="text/event-stream"),
    "JSON Lines": post_text(JSON_LINES, "application/jsonlines"),
    "CSV": post_text('inputs\r\nHi\r\n"Once, ""upon""\na time"\r\n', "text/csv"),
    "CSV without a header": post_text("Hi\nOnce\n", "text/csv"),
    "chat": chat(),
    "chat on /invocations": chat() | {"path": "/invocations"},
    "chat in parts": chat(messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]),
    "chat with labels": chat(max_tokens=None, max_completion_tokens=3, user="u", metadata={}),
    "chat with logprobs": chat(logprobs=True, top_logprobs=2),
    "chat with several choices": chat(n=2, seed=5, temperature=0.8, top_p=0.9),
    "chat with a schema": chat(response_format=SCHEMA, max_tokens=40),
    "chat with a tool": chat(**TOOLS),
    "chat streamed": chat(**USAGE),
    "chat streamed with logprobs": chat(logprobs=True, **STREAM),
    "chat streamed with a tool": chat(**TOOLS, **STREAM),
    "chat refused": chat(temperature=-1),
    "a completion": completion(),
    "a completion of the default length": completion(max_tokens=None),
    "a completion with echo": completion(echo=True),
    "a completion with logprobs": completion(logprobs=2),
    "completions with a bad prompt": completion(prompt=["Hi", ""]),
    "a completion streamed": completion(**USAGE),
    "an empty prompt": post(inputs("")),
    "an empty prompt streamed": post(inputs("") | STREAM),
    "an over-long prompt": post(inputs("a" * 300)),
    "an unknown parameter": post(inputs("Hi", temprature=1)),
    "a malformed body": post_text("{", "application/json"),
    "a form": post_text("a=b", "application/x-www-form-urlencoded"),
    "too many inputs": post(inputs(["a"] * 40, n=128, **SAMPLED)),
    "another site's page": post(inputs("Hi"), Origin="https://example.com"),
    "an unknown route": get("/nowhere"),
    "a wrong method": get("/v1/completions"),
    "POST /": post(inputs("Hi"), "/"),
    "POST /predictions": post(inputs("Hi"), "/predictions/any"),
    "SageMaker": post(inputs("Hi"), "/endpoints/any/invocations"),
    "SageMaker refused": post(inputs(""), "/endpoints/any/invocations"),
    "SageMaker streamed": post(inputs("Hi") | STREAM, "/endpoints/any/invocations-response-stream"),
    "SageMaker queued": post(inputs("Hi"), "/endpoints/any/async-invocations"),
    "GET /ping": get("/ping"),
    "POST /ping": post({}, "/ping"),
    "GET /v1/models": get("/v1/models"),
    "GET /timeline": get("/timeline?after=0"),
    "GET /openapi.json": get("/openapi.json"),
    "GET /": get("/"),
    "GET /metrics": get("/metrics"),
}

KEY = {"Authorization": "Bearer released"}
TGI_WITH_A_KEY = {
    "one input": post(inputs("Once"), **KEY),
    "a list": post(inputs(["Hi", ""]), **KEY),
    "a stream": post(inputs("Once") | STREAM, **KEY),
    "no key": post(inputs("Once")),
    "no key for chat": chat(),
    "/ping needs no key": get("/ping"),
}

EMBEDDING = {
    "one input": post({"inputs": "Hi"}),
    "a list": post({"inputs": ["Hi", 5], "parameters": {"normalize": True, "dimensions": 4}}),
    "OpenAI's": post({"input": ["Hi", "a" * 300], "dimensions": 4}, "/v1/embeddings"),
    "OpenAI's in base64": post({"input": "Hi", "encoding_format": "base64"}, "/v1/embeddings"),
    "CSV": post_text("inputs\nHi\n", "text/csv"),
}

BUNDLE = {
    "a question": post({"question": "Why?"}),
    "no question": post({"inputs": "Why?"}),
}

TEXTS = ["Good", "Not so good", "a" * 300]
PAIR = {"text": "Good", "text_pair": "Bad"}
# Each is a stored model, its settings, and the inputs and parameters for `predict`.
PREDICTIONS = {
    "the pipeline format": ("generator", {"reply_format": "pipeline"}, ["Hi", "Once"], SHORT),
    "the pipeline format of one input": ("generator", {"reply_format": "pipeline"}, "Hi", SHORT),
    "classification": ("classifier", {}, [*TEXTS, PAIR], {}),
    "every label": ("classifier", {}, TEXTS, {"top_k": None, "truncate": True}),
    "zero-shot classification": (
        "entailer",
        {},
        "Good",
        {"candidate_labels": ["a", "b"], "hypothesis_template": "{}.", "multi_label": True},
    ),
    "reranking": (
        "reranker",
        {"task": "reranking"},
        {"query": "Hi", "texts": TEXTS[:2]},
        {"raw_scores": True},
    ),
    "token classification": ("tagger", {}, "Hi", {"aggregation_strategy": "none"}),
    "grouped entities": ("tagger", {}, "Hi you", {"aggregation_strategy": "simple"}),
    "question answering": ("reader", {}, {"question": "Who?", "context": "I am he"}, {"top_k": 2}),
    "fill-mask": ("filler", {}, "Hi <mask>", {"top_k": 2}),
    "exported shapes": ("shapes-export", {}, TEXTS, {"top_k": None}),
    "traced shapes": ("shapes-torchscript", {}, TEXTS, {"top_k": None}),
}
