"""The OpenAPI document, against the models that parse bodies and against real replies."""

import subprocess
import sys

import pytest
import requests

from carpool.jobs.parameters import Parameters
from carpool.protocol.dialects.chat import ChatBody
from support.servers import serving

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "unsupported_method",
)


@pytest.fixture(scope="module")
def host(tiny):
    with serving("embedded", tiny()) as server:
        yield server


def test_schemathesis_finds_no_fault(host, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{host.url}/openapi.json"]
    command += [f"--checks={','.join(CHECKS)}", "--phases=fuzzing", "--max-examples=60"]
    command += ["--seed=1", "--suppress-health-check=all", "--generation-database=none"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert host.metric("carpool_inputs_total") > 0
    assert "Traceback" not in host.log


def test_the_document_has_every_field_that_a_dialect_reads(host):
    schemas = host.get("/openapi.json").json()["components"]["schemas"]
    parameters = {*Parameters.model_fields, *Parameters.aliases}
    assert set(schemas["Parameters"]["properties"]) == parameters
    assert set(schemas["ChatBody"]["properties"]) > {*ChatBody.model_fields, *parameters}
    assert schemas["ChatBody"]["properties"]["n"]["anyOf"][0]["maximum"] == 128


def test_fastapi_adds_no_page_and_no_error_shape_of_its_own(host):
    assert [host.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]
    assert "HTTPValidationError" not in host.get("/openapi.json").text
    for after in ("-1", "x", "9" * 19):
        reply = host.get(f"/timeline?after={after}")
        assert reply.json() == {"error": "after must be a step number", "code": 400}
    for path in ("/", "/ping", "/metrics", "/timeline", "/v1/models", "/openapi.json"):
        assert requests.head(host.url + path, timeout=60).status_code == 200
