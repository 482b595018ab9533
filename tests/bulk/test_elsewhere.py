"""The same records from an endpoint, from Ray and from Batch Transform."""

import ipaddress
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import psutil
import pytest
from moto import mock_aws

from carpool.errors import SetupError, Unavailable
from carpool.protocol.wire import RawRequest
from carpool_deploy import Client, delete
from carpool_deploy.aws import account
from carpool_deploy.bulk import job, locations
from carpool_deploy.bulk.dataset import Dataset, ReadOptions
from carpool_deploy.bulk.journal import read_state
from carpool_deploy.bulk.remote import Remote
from support.aws import ROLE, WatchedSession, inventory
from support.commands import carpool, read_lines, write_lines
from support.in_process import finish, shared_model, shared_service
from support.names import RESNET
from support.samples import close_to, file_of, picture
from support.servers import CARPOOL, serving, wait_until


def job_of(tiny, count):
    rows = [{"inputs": f"row {n}", "parameters": {"seed": n}} for n in range(count)]
    rows[1]["inputs"], rows[2]["parameters"], rows[3] = "", {"top_q": 1}, {"id": 3}
    rows[16:32] = [{"inputs": [n] * n * 20} for n in range(16, 32)]  # A whole request of bad ones
    flags = [write_lines("in.jsonl", rows), "-p", "max_new_tokens=3", "-p", "do_sample=true"]
    carpool("run", *flags, "--model", tiny(), "-o", "here.jsonl")
    return flags, read_lines("here.jsonl")


def test_an_endpoint_that_is_often_full_and_then_gone(tiny, monkeypatch):
    flags, expected = job_of(tiny, 200)
    with serving("embedded", tiny(), max_batch_inputs=8, max_queued_inputs=40) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", server.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER", server.url)
        assert carpool("run", *flags, "--endpoint", "demo", "-o", "aws.jsonl").exit_code == 1
        remote = Remote(Client(server.url))
        remote.concurrency = 32
        options = ReadOptions(parameters={"max_new_tokens": 3, "do_sample": True})
        job.run(Dataset("in.jsonl", options), "url.jsonl", remote)
    assert read_lines("aws.jsonl") == read_lines("url.jsonl") == expected
    assert remote.concurrency < 32
    with pytest.raises(Unavailable, match="is the server running"):
        carpool("run", *flags, "--endpoint", server.url, "-o", "gone.jsonl")
    assert read_lines("gone.jsonl") == []
    with pytest.raises(Unavailable, match="is it running"):
        carpool("run", *flags, "--endpoint", server.url, "-o", "url.jsonl")


@contextmanager
def ending(process):
    try:
        yield process
        process.wait(200)
    finally:
        process.terminate()


@pytest.mark.slow
def test_two_ray_workers_of_which_one_is_killed(tiny):
    flags, expected = job_of(tiny, 3000)
    command = [
        *CARPOOL,
        "run",
        *flags,
        "--model",
        tiny(),
        "--ray",
        "--workers=2",
        "-o",
        "ray.jsonl",
    ]
    with Path("log").open("w") as log, ending(subprocess.Popen(command, stderr=log)) as process:

        def actors():
            assert process.poll() is None, Path("log").read_text()
            found = []
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found += [child] * ("_Actor" in " ".join(child.cmdline()))
            return found

        wait_until(lambda: len(actors()) == 2 and Path("ray.jsonl").stat().st_size, 300)
        links = [link for actor in actors() for link in actor.net_connections() if link.raddr]
        actors()[0].kill()
        assert read_state(Path("ray.jsonl.carpool")).rows < 3000
    assert read_lines("ray.jsonl") == expected, Path("log").read_text()
    peers = [ipaddress.ip_address(link.raddr.ip.removeprefix("::ffff:")) for link in links]
    assert peers and all(peer.is_loopback for peer in peers)


@pytest.fixture
def batch_transform(tiny, monkeypatch):
    """moto accepts a job and runs nothing, so this plays SageMaker's part with the real service."""
    session = WatchedSession()
    session.loses_a_line = False

    def run_job(params, **_):
        s3, source = (
            boto3.client("s3"),
            locations.Location(params["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"]),
        )
        target, service = (
            locations.Location(params["TransformOutput"]["S3OutputPath"]),
            shared_service(tiny()),
        )
        for shard in source.entries():
            kind = params["TransformInput"]["ContentType"]
            requests = [
                service.parse(RawRequest(line, kind))
                for line in (source / shard.name).read().splitlines()
            ]
            finish(service)
            lines = [request.reply([]).body + "\n" for request in requests][session.loses_a_line :]
            s3.put_object(
                Bucket=target.bucket, Key=f"{target.key}{shard.name}.out", Body="".join(lines)
            )

    session.events.register("provide-client-params.sagemaker.CreateTransformJob", run_job)
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    with mock_aws():
        monkeypatch.setattr(account.boto3, "Session", lambda **_: session)
        locations.s3.cache_clear()
        yield session


def test_batch_transform(tiny, batch_transform):
    flags, expected = job_of(tiny, 50)
    command = ["transform", *flags, "--model", tiny(), "--role", ROLE, "--instances=2"]
    assert "create_transform_job" in carpool(*command, "-o", "a.jsonl", "--dry-run").stdout
    assert batch_transform.calls == []
    for output in ("a.jsonl", "b.jsonl"):  # The second joins the same job again.
        assert carpool(*command, "-o", output).exit_code == 1
        assert read_lines(output) == expected
    (request,) = batch_transform.requests("create_transform_job")
    assert (request["MaxPayloadInMB"], request["MaxConcurrentTransforms"]) == (1, 100)
    assert request["TransformInput"]["SplitType"] == "Line"
    assert "ModelDataUrl" in batch_transform.requests("create_model")[0]["PrimaryContainer"]
    assert sum("/in/" in key for key in inventory()["objects"]) == 8

    delete("carpool-transform")
    assert inventory() == {}
    batch_transform.loses_a_line = True
    with pytest.raises(SetupError, match="6 results for 7 inputs"):
        carpool(*command, "-o", "c.jsonl")
    with pytest.raises(SetupError, match="InstanceType cannot be"):
        carpool(*command, "-o", "d.jsonl", "--instance-type=ml.p5e.48xlarge")


def test_a_folder_of_images_with_a_real_model():
    Path("photos").mkdir()
    images = [file_of(picture(0)), b"not a picture", file_of(picture(1, mode="L"))]
    for number, image in enumerate(images):
        Path(f"photos/{number}.png").write_bytes(image)
    result = carpool("run", "photos", "--model", RESNET, "-o", "out.jsonl")
    first, bad, last = read_lines("out.jsonl")
    assert result.exit_code == 1 and "Line 2: the image is none of" in result.stderr
    assert (bad["file"], bad["line"]) == ("1.png", 2)
    assert [first["output"], last["output"]] == close_to(shared_model(RESNET).predict(images[::2]))
