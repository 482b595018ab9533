"""Keeps credentials out of bundles and off the screen."""

import re
from fnmatch import fnmatch
from pathlib import PurePath

from carpool.errors import SetupError

_PRIVATE_NAMES = (
    ".*",
    "__pycache__",
    "venv",
    "*.env",
    "*.pem",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.jks",
    "id_rsa*",
    "id_ed25519*",
    "id_ecdsa*",
    "credentials",
    "credentials.json",
    "secrets.json",
    "token",
    "token.txt",
    "stored_tokens",
    "*accesskeys.csv",
)
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"
    r"|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b"
    r"|\b(?:gh[pousr]_|github_pat_|sk-)[\w-]{30,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----"
    r"|(?<=://)[^/\s:@$]+:[^/\s@$]+(?=@)"  # A password in a URL, unless it is ${A_VARIABLE}
    r"|(?i:aws_secret_access_key|aws_session_token)\W{1,8}[A-Za-z0-9/+=]{40,}"
    r"|(?i:(?:^option\.|[=,] ?)(?:hf|hub|hugging_face_hub|use_auth)_token)\\?=[^\s,]{8,}",
    re.MULTILINE,
)


def is_private(path: PurePath) -> bool:
    return any(fnmatch(part.lower(), name) for part in path.parts for name in _PRIVATE_NAMES)


def line_with_secret(text: str) -> int | None:
    match = _SECRET.search(text)
    return text.count("\n", 0, match.start()) + 1 if match else None


def refuse_secrets(name: str, content: bytes) -> None:
    if line := line_with_secret(content.replace(b"\0", b"").decode(errors="replace")):
        raise SetupError(
            f"{name} seems to hold a token or a key (line {line}), and a bundle is no place for "
            "one; read it from the environment instead"
        )


def redacted(text: str) -> str:
    return _SECRET.sub("[hidden]", text)
