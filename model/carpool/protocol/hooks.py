"""The bundle's own `preprocess` and `postprocess` functions."""

import inspect
import logging
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from carpool.errors import CarpoolError, SetupError
from carpool.jobs.encoding import to_json

log = logging.getLogger(__name__)

HOOKS_FILE = Path("model/hooks.py")
_ARGUMENTS = {"preprocess": ("body",), "postprocess": ("reply", "body")}

Result = TypeVar("Result")


@dataclass(frozen=True)
class Hooks:
    """The functions that a bundle runs on each body before the model, and on each reply after."""

    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[Any, Any], Any] | None = None

    @classmethod
    def load(cls, bundle: Path | None) -> "Hooks":
        if bundle is None or not (bundle / HOOKS_FILE).is_file():
            return cls()
        try:
            names = runpy.run_path(str(bundle / HOOKS_FILE))
        except Exception as error:
            raise SetupError(f"{HOOKS_FILE} failed to load: {error!r}") from error
        hooks = cls(names.get("preprocess"), names.get("postprocess"))
        if hooks == cls():
            raise SetupError(f"{HOOKS_FILE} defines neither preprocess nor postprocess")
        for name, arguments in _ARGUMENTS.items():
            try:
                inspect.signature(names.get(name, lambda *_: None)).bind(*arguments)
            except TypeError:
                raise SetupError(
                    f"in {HOOKS_FILE}, {name} must be defined as {name}({', '.join(arguments)})"
                ) from None
        return hooks

    def before(self, body: object) -> object:
        hook = self.preprocess
        return _guarded("preprocess", lambda: hook(body)) if hook else body

    def after(self, reply: object, body: object) -> str:
        hook = self.postprocess
        if not hook:
            return to_json(reply)
        return _guarded("postprocess", lambda: to_json(hook(reply, body)))


def _guarded(name: str, call: Callable[[], Result]) -> Result:
    try:
        return call()
    except CarpoolError:
        raise
    except (Exception, SystemExit) as error:
        log.exception("The %s hook raised", name)
        raise CarpoolError(f"the {name} hook raised {type(error).__name__}") from error
