"""The archive that deploy uploads, run as SageMaker would run it, and called through boto3."""

import asyncio
import json
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path

import boto3
import uvicorn
from moto import mock_aws

from carpool.settings import Settings
from carpool_deploy import deploy
from carpool_deploy.server.djl import DjlGateway
from carpool_deploy.server.gate import AdmissionGate
from carpool_deploy.server.routes import build_app
from support.aws import ON_MOTO, WatchedSession
from support.in_process import ask, events
from support.names import S
from support.oracle import oracle
from support.servers import djl_serving, free_port, wait_until

# From the LMI image's Dockerfile.
IMAGE_ENVIRONMENT = {
    "JAVA_OPTS": "-Xmx1g -Xms1g -XX:+ExitOnOutOfMemoryError -Dai.djl.util.cuda.fork=true",
    "SERVING_FEATURES": "vllm",
    "MODEL_LOADING_TIMEOUT": "1200",
    "PREDICT_TIMEOUT": "240",
}


@contextmanager
def sagemaker_runtime(container_url):
    """What AWS puts between boto3 and a container."""
    gateway, port = DjlGateway(Settings(), container_url), free_port()
    server = uvicorn.Server(
        uvicorn.Config(build_app(AdmissionGate(gateway)), port=port, log_config=None)
    )

    async def serve():
        await server.serve()
        await gateway.disconnect()

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield boto3.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{port}")
    finally:
        server.should_exit = True
        thread.join()


def rehearse(python, model_id, **options):
    """Deploys from the current folder, checks the answers, and returns the container's log."""
    options |= {"model_id": model_id, "max_batch_inputs": 2}
    lines = [f"option.{key}={value}\n" for key, value in options.items()]
    Path("serving.properties").write_text("".join(lines))
    Path("model").mkdir()
    Path("model/hooks.py").write_text("def preprocess(body): return body.get('wrapped', body)")
    with mock_aws():
        deploy("rehearsal", session=(session := WatchedSession()), **ON_MOTO)
        container = session.requests("create_model")[0]["PrimaryContainer"]
        boto3.client("s3").download_file(*container["ModelDataUrl"][5:].split("/", 1), "up.tar.gz")
    with tarfile.open("up.tar.gz") as tar:
        tar.extractall(folder := Path.cwd() / "opt-ml-model", filter="data")
    files = sorted(folder.rglob("*"))
    for path in (*files, folder):
        path.chmod(0o555)

    environment = IMAGE_ENVIRONMENT | container["Environment"]
    # Root may write anyway, so the test also checks that nothing did.
    environment |= {"PYTHON_EXECUTABLE": str(python), "PYTHONDONTWRITEBYTECODE": "1"}
    prompts = [S, "Hi", "One, two,"]
    with (
        djl_serving(folder, Path.cwd() / "home", **environment) as djl,
        sagemaker_runtime(djl.url) as runtime,
    ):
        call = {"EndpointName": "rehearsal", "ContentType": "application/json"}
        body = json.dumps({"wrapped": ask(prompts, max_new_tokens=6, details=True)})
        results = json.load(runtime.invoke_endpoint(**call, Body=body)["Body"])
        body = json.dumps(ask(S, stream=True, max_new_tokens=6))
        stream = runtime.invoke_endpoint_with_response_stream(**call, Body=body)["Body"]
        chunks = events(b"".join(event["PayloadPart"]["Bytes"] for event in stream).decode())
        assert djl.get("/models").status_code == 404
    expected = [oracle(model_id).text(prompt, max_new_tokens=6) for prompt in prompts]
    assert [result["generated_text"] for result in results] == expected
    assert max(result["details"]["peak_batch_size"] for result in results) == 2
    assert "".join(chunk["token"]["text"] for chunk in chunks) == expected[0]
    assert sorted(folder.rglob("*")) == files
    return djl.log
