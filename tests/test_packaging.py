"""The installed product, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support.in_process import ask
from support.names import ROOT
from support.needs import require
from support.oracle import oracle
from support.servers import Server


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by pip from a git URL, so it holds only what is committed."""
    require(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    folder = tmp_path_factory.mktemp("wheel")
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "-w",
        folder,
        f"git+{ROOT.as_uri()}",
    )
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_installs_only_its_two_packages(wheel):
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"carpool", "carpool_deploy"}


def test_the_wheel_does_the_main_job_through_djl(wheel, tiny, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv, "install", "-q", "--no-deps", wheel)
    # Borrow the dependencies. The checkout is not borrowed: a .pth file's own .pth are not read.
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = [venv / "bin" / "python", "-c", "import carpool; print(carpool.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path).startswith(os.fsencode(venv))

    command = [venv / "bin" / "carpool", "serve", "--port=0", "--djl=dynamic", "--model", tiny()]
    server = Server(command, "djl-dynamic", cwd=tmp_path)
    try:
        server.wait_until_ready()
        first, second = server.together(ask(["a", "b"]), ask(["c"]))
    finally:
        server.stop()
    texts = [result["generated_text"] for result in first.json() + second.json()]
    assert texts == [oracle(tiny()).text(prompt) for prompt in "abc"]
