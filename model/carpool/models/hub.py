"""Fetches one file from the hub, and tells an absent file from one that cannot be downloaded."""

import logging
from http import HTTPStatus
from pathlib import Path

from carpool.errors import SetupError, first_line

log = logging.getLogger(__name__)

# These go by name, because the hub's client has changed its HTTP library between versions.
_OFFLINE_ERRORS = ("OfflineModeIsEnabled", "ConnectError", "ConnectTimeout")


def download(repo: str, name: str, revision: str | None, trust_cache: bool) -> Path | None:
    """The file's place in the cache, or `None` if the repository has no such file.

    With `trust_cache`, a machine that is offline takes what its cache lacks to be absent.
    """
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        cause = error.__cause__
        # A mirror answers with a plain 404, without the header that the client looks for.
        if getattr(getattr(cause, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
            return None
        if try_to_load_from_cache(repo, name, revision=revision) is _CACHED_NO_EXIST:
            return None
        if trust_cache and type(cause).__name__ in _OFFLINE_ERRORS:
            log.info("The hub is out of reach, so %s is taken to have no %s", repo, name)
            return None
        reason = first_line(cause if isinstance(cause, Exception) else error)
        raise SetupError(
            f"cannot download {name} of {repo}, and it is not in the cache ({reason}). Check "
            "model_id and the connection, and set HF_TOKEN for a gated model."
        ) from error
