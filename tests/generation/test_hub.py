"""A file that cannot be downloaded is not an absent file. The hub is a server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import tokenization_utils_base

from carpool.errors import SetupError
from carpool.generation.profile import ModelProfile
from carpool.models.checkpoint import Checkpoint
from carpool.settings import Settings
from carpool.tasks.registry import task_name
from carpool.tasks.sentence_folder import SentenceFolder

SETTINGS = Settings(model_id="someone/model")


@pytest.fixture
def refused(tiny, tmp_path, monkeypatch):
    """Serves the tiny model as a hub would, except for the names that a test adds to this set."""
    names, folder = set(), Path(tiny())

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(403 if path.name in names else 200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if not content and path.name not in names:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # transformers lists extra templates through a client that keeps its first address.
        monkeypatch.setattr(tokenization_utils_base, "list_repo_templates", lambda *_, **__: [])
        yield names
        server.shutdown()


def describe():
    checkpoint = Checkpoint.find(SETTINGS)
    return task_name(checkpoint, SETTINGS), ModelProfile.load(checkpoint, SETTINGS).vocab_size


@pytest.mark.parametrize("name", ["modules.json", "generation_config.json", "chat_template.jinja"])
def test_the_load_fails_and_says_why(refused, name):
    refused.add(name)
    with pytest.raises(SetupError, match=rf"cannot download {name} of someone/model.*403"):
        describe()
    refused.clear()
    assert describe() == ("text-generation", 260)


def test_offline_with_a_cache_that_never_asked_for_the_modules(refused, monkeypatch):
    checkpoint = Checkpoint.find(SETTINGS)
    ModelProfile.load(checkpoint, SETTINGS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert describe() == ("text-generation", 260)
    with pytest.raises(SetupError, match=r"cannot download modules\.json"):
        SentenceFolder(checkpoint)
