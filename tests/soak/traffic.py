"""Marked requests of every kind, each with the answer that plain transformers gives alone."""

import itertools
import json
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from carpool.protocol.wire import JSON, JSON_LINES
from soak.reference import TEMPERATURE, TOP_P, NearTie, Reference
from support.in_process import ask, events

SHARED_PREFIX = "You are a helpful assistant. Go on: "  # It fills two blocks of the prefix cache.


@dataclass(frozen=True)
class Refusal:
    """An error in place of an answer. An expected one holds only a part of the message."""

    message: str
    code: int = 400


@dataclass(frozen=True)
class ChatAnswer:
    """What is compared of one choice in a chat's reply."""

    content: str
    finish_reason: str


@dataclass
class Call:
    """One request, and a result for each of its inputs or choices."""

    body: object
    expected: list = field(default_factory=list)
    content_type: str = JSON
    mark: str = ""
    kind: str = ""

    def __post_init__(self):
        if not isinstance(self.body, bytes):
            self.body = json.dumps(self.body).encode()

    @property
    def status(self):
        return 400 if all(isinstance(result, Refusal) for result in self.expected) else 200

    def is_answered_by(self, results):
        return len(results) == len(self.expected) and all(map(_matches, self.expected, results))


def _matches(expected, result):
    if isinstance(expected, Refusal) and isinstance(result, Refusal):
        return expected.code == result.code and expected.message in result.message
    return expected == result


def read_results(text):
    """Reads a reply of any shape as one text, chat answer or refusal for each input or choice."""
    whole = []
    streamed = {}
    pieces = defaultdict(str)
    for event in events(text):
        match event:
            case {"token": token, "index": index}:
                pieces[index] += token["text"]
                if "generated_text" in event:
                    if event["generated_text"] != pieces[index]:
                        raise ValueError(f"the tokens do not join to the text: {text}")
                    streamed[index] = pieces[index]
            case {"choices": [{"delta": delta, "index": index, "finish_reason": reason}]}:
                pieces[index] += delta.get("content", "")
                if reason:
                    streamed[index] = ChatAnswer(pieces[index], reason)
            case {"choices": items} | [*items]:
                whole += map(_read_result, items)
            case _:
                whole.append(_read_result(event))
    return whole + [streamed.get(index) for index in range(len(pieces))]


def _read_result(item):
    match item:
        case {"generated_text": text}:
            return text
        case {"message": {"content": content}, "finish_reason": reason}:
            return ChatAnswer(content, reason)
        case {"error": {"message": message, "code": code}} | {"error": message, "code": code}:
            return Refusal(message, code)
    raise ValueError(f"not a result: {item}")


def make_calls(model_id, count):
    """No two calls have the same mark or prompt, so a reply to the wrong caller is a fault."""
    reference = Reference(model_id)
    calls = []
    numbers = itertools.count()
    while len(calls) < count:
        with suppress(NearTie):
            calls.append(_CallMaker(reference, next(numbers)).make())
    return calls


class _CallMaker:
    """The maker of the call with a given number. Each kind of call has a method."""

    def __init__(self, reference, number):
        self._reference = reference
        self._seed = number
        self._random = random.Random(number)
        self._mark = f"mark{number:06}"
        self._length = self._random.randint(1, 10)

    def make(self):
        kinds = (
            self.single,
            self.several,
            self.several_with_a_bad_input,
            self.sampled,
            self.beams,
            self.stream,
            self.chat,
            self.streamed_chat,
            self.constrained,
            self.data_set,
            self.bad_json,
            self.bad_parameter,
            self.bad_length,
            self.disconnect,
        )
        kind = self._random.choice(kinds)
        call = kind()
        call.mark = self._mark
        call.kind = kind.__name__
        return call

    def single(self):
        prompt = self._prompt()
        return Call(self._ask(prompt), [self._greedy(prompt)])

    def several(self, stream=False):
        prompts = self._prompts()
        return Call(self._ask(prompts, stream=stream), [self._greedy(one) for one in prompts])

    def several_with_a_bad_input(self):
        first, last = self._prompt(), self._prompt()
        expected = [self._greedy(first), Refusal("the prompt is empty"), self._greedy(last)]
        return Call(self._ask([first, "", last]), expected)

    def sampled(self):
        prompts = self._prompts()
        expected = []
        for prompt in prompts:
            ids = self._reference.sampled(prompt, self._length, self._seed)
            expected.append(prompt + self._reference.decode(ids))
        return Call(self._ask(prompts, **self._sampling()), expected)

    def beams(self):
        prompt = self._prompt()
        text = self._reference.decode(self._reference.beams(prompt, self._length))
        return Call(self._ask(prompt, num_beams=2), [prompt + text])

    def stream(self):
        return self.several(stream=True)

    def chat(self, stream=False, num_choices=1):
        messages = [{"role": "user", "content": self._prompt()}]
        tokenizer = self._reference.tokenizer
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        length = max(self._length, 6)  # A chat does not echo its mark, so its text must tell.
        expected = []
        for sequence in range(num_choices):
            ids = self._reference.sampled(prompt, length, self._seed, sequence)
            reason = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
            expected.append(ChatAnswer(self._reference.decode(ids), reason))
        body = {"messages": messages, "max_tokens": length, "stream": stream, "n": num_choices}
        return Call(body | self._sampling(), expected)

    def streamed_chat(self):
        return self.chat(stream=True, num_choices=2)

    def constrained(self):
        prompt = self._prompt()
        grammar = {"type": "regex", "value": self._mark + "[a-z]{3}"}
        ids = self._reference.letters_after(prompt, self._mark, 3)
        return Call(ask(prompt, grammar=grammar), [self._reference.decode(ids)])

    def data_set(self):
        prompts = self._prompts()
        body = "\n".join(json.dumps(self._ask(prompt)) for prompt in prompts)
        return Call(body.encode(), [self._greedy(prompt) for prompt in prompts], JSON_LINES)

    def bad_json(self):
        return Call(b'{"inputs": "' + self._prompt().encode(), [Refusal("not valid JSON")])

    def bad_parameter(self):
        return Call(ask(self._prompt(), **{self._mark: 1}), [Refusal(self._mark)])

    def bad_length(self):
        prompt = self._prompt() * 30
        return Call(ask(prompt), [Refusal(f"{len(prompt)} tokens")])

    def disconnect(self):
        return Call(ask(self._prompt(), stream=self._random.random() < 0.5, ignore_eos=True))

    def _prompt(self):
        prefix = self._random.choice(["", SHARED_PREFIX])
        filler = "word " * self._random.randrange(8)
        return f"{prefix}{self._mark} {filler}{self._random.random():.3f}"

    def _prompts(self):
        return [self._prompt() for _ in range(self._random.randint(2, 4))]

    def _ask(self, inputs, **options):
        return ask(inputs, max_new_tokens=self._length, return_full_text=True, **options)

    def _sampling(self):
        return {"temperature": TEMPERATURE, "top_p": TOP_P, "seed": self._seed}

    def _greedy(self, prompt):
        return prompt + self._reference.decode(self._reference.greedy(prompt, self._length))
