"""Drives the service as a host would, without a server."""

import json
import math
from functools import cache

import carpool
from carpool.protocol.request import flatten
from carpool.protocol.wire import RawRequest
from carpool.service.service import Service
from carpool.settings import resolve


def load_service(model_id, bundle=None, **settings):
    return Service.load(resolve({"model_id": model_id, **settings}, {}), bundle)


shared_service = cache(load_service)


def shared_model(model_id, **settings):
    return carpool.Model(shared_service(model_id, **settings))


def submit(service, body):
    raw = body if isinstance(body, RawRequest) else RawRequest(json.dumps(body).encode())
    request = service.parse(raw)
    service.wait_for_intake(math.inf)
    service.submit(request.jobs)
    service.wait_for_intake(math.inf)
    return request


def finish(service):
    """Steps until idle, and returns the passes as lists of (request, input, tokens)."""
    passes = []
    while service.busy:
        service.step()
        passes += [step["inputs"] for step in service.metrics.timeline()[-1:]]
        assert len(passes) < 20_000, "the service makes no progress"
    return passes


def replies(service, *bodies):
    """The replies to separate requests that share one batch."""
    requests = [submit(service, body) for body in bodies]
    finish(service)
    jobs, offsets = flatten(requests)
    service.reply_deadline = math.inf
    whole = [request.reply(jobs[offsets[n] : offsets[n + 1]]) for n, request in enumerate(requests)]
    service.reply_deadline = None
    return whole


def answers(service, *bodies):
    return [json.loads(reply.body) for reply in replies(service, *bodies)]


def ask(inputs, stream=False, **parameters):
    return {"inputs": inputs, "parameters": parameters} | ({"stream": True} if stream else {})


def events(text):
    """The objects of a JSON Lines or SSE body."""
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def assert_no_leak(service):
    assert not service.busy
    assert service.engine.memory_used == 0
    assert not service.engine.scheduler.running
