"""Marked requests of every kind, and the answer that each gets alone."""

import json
import random
from dataclasses import dataclass

from carpool.protocol.wire import JSON, JSON_LINES, RawRequest
from support.in_process import ask, events, load_service, replies


@dataclass
class Call:
    mark: str
    kind: str
    body: bytes
    content_type: str
    status: int = 0
    answer: list | None = None


def calls(model_id, count):
    alone = load_service(model_id, prefix_caching=False, speculation=False)
    made = [_call(number) for number in range(count)]
    for call in made:
        if call.kind != "disconnect":
            (reply,) = replies(alone, RawRequest(call.body, call.content_type))
            call.status, call.answer = reply.status, comparable(reply.body)
            assert (call.status == 400) == call.kind.startswith("bad"), reply.body
    return made


def comparable(text):
    """A reply's objects without what differs from call to call, each input's still in order."""
    found = []
    for event in events(text):
        match event:
            case {"error": {"message": message, "code": code}}:  # DJL's rolling mode flattens it.
                event = {"error": message, "code": code}
            case {"id": _, "choices": choices}:
                usage = event.get("usage", {}) | {"prompt_tokens_details": None}
                event = {"index": choices[0]["index"], "choices": choices, "usage": usage}
        found.append(event)
    return sorted(found, key=lambda event: event.get("index", 0) if isinstance(event, dict) else 0)


def _call(number):
    chance, mark = random.Random(number), f"mark{number:06}"

    def prompt():  # Half of them share a prefix of two blocks.
        shared = chance.choice(["", "You are a helpful assistant. Go on: "])
        return f"{shared}{mark} {'word ' * chance.randrange(8)}{chance.random():.3f}"

    def prompts():
        return [prompt() for _ in range(chance.randint(2, 4))]

    length = {"max_new_tokens": chance.randint(1, 10)}
    marked = length | {"return_full_text": True}
    sampled = {"temperature": 0.8, "top_p": 0.9, "seed": number}
    chat = {"messages": [{"role": "user", "content": prompt()}], **length}
    grammar = {"type": "regex", "value": f"{mark}[a-z]{{3}}"}
    bodies = {
        "single": ask(prompt(), **marked),
        "list": ask(prompts(), **marked),
        "list with a bad input": ask([prompt(), "", prompt()], **marked),
        "sampled": ask(prompts(), **marked, **sampled),
        "beams": ask(prompt(), num_beams=2, **marked),
        "stream": ask(prompts(), stream=True, **marked),
        "chat": chat | sampled,
        "streamed chat": chat | sampled | {"stream": True, "n": 2},
        "constrained": ask(prompt(), grammar=grammar),
        "data set": b"\n".join(json.dumps(ask(p, **marked)).encode() for p in prompts()),
        "bad JSON": b'{"inputs": "' + prompt().encode(),
        "bad parameter": ask(prompt(), **{mark: 1}),
        "bad length": ask(prompt() * 30),
        "disconnect": ask(prompt(), stream=chance.random() < 0.5, ignore_eos=True),
    }
    kind = chance.choice(list(bodies))
    body = bodies[kind] if isinstance(bodies[kind], bytes) else json.dumps(bodies[kind]).encode()
    return Call(mark, kind, body, JSON_LINES if kind == "data set" else JSON)
