"""A model's files, wherever they are: on the hub, in a folder, in S3, or under a LoRA adapter."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from carpool.errors import SetupError
from carpool.models import quantised, s3
from carpool.models.load_errors import as_load_error
from carpool.settings import Settings

ADAPTER_CONFIG = "adapter_config.json"


def has_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def locate(model_id: str, only_json: bool = False) -> str:
    """What `from_pretrained` should be given: a hub id, or a folder on this machine."""
    if model_id.startswith("s3://"):
        with as_load_error(f"cannot download {model_id}"):
            return str(s3.download(model_id, ".json" if only_json else ""))
    folder = Path(model_id).expanduser()
    if folder.is_dir():
        if not has_model(folder):
            raise SetupError(f"{model_id} has no config.json; name a folder of save_pretrained's")
        return str(folder)
    if model_id.startswith((".", "/", "~")):
        raise SetupError(f"there is no folder {model_id}; check model_id")
    return model_id


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, and the loaders that read them.

    Each loader imports transformers itself, because that import takes seconds.
    """

    location: str
    settings: Settings
    adapter: "Checkpoint | None" = None

    @classmethod
    def find(cls, settings: Settings, only_json: bool = False) -> "Checkpoint":
        found = cls(locate(settings.model_id, only_json), settings)
        if found.read_json("config.json") or not (adapter := found.read_json(ADAPTER_CONFIG)):
            return found
        if adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path"):
            raise SetupError(
                f"{settings.model_id} is not a LoRA adapter that names its base model in "
                f"{ADAPTER_CONFIG}; merge it into the model yourself"
            )
        base = replace(settings, revision=adapter.get("revision"))
        name = adapter["base_model_name_or_path"]
        beside = Path(found.location, name)  # A bundle keeps the base model in a folder.
        return cls(locate(str(beside) if has_model(beside) else name, only_json), base, found)

    def find_file(self, name: str) -> Path | None:
        from transformers.utils.hub import cached_file

        try:
            path = cached_file(self.location, name, revision=self.settings.revision)
        except (OSError, ValueError):
            return None
        return Path(path) if path else None

    def file(self, name: str) -> Path:
        if not (path := self.find_file(name)):
            raise SetupError(f"{self.settings.model_id} has no {name}")
        return path

    def read_json(self, name: str) -> Any:
        """One of the model's JSON files, or `None` if it has no such file."""
        path = self.find_file(name)
        with as_load_error(f"cannot read {name} of {self.settings.model_id}"):
            return json.loads(path.read_bytes()) if path else None

    def config(self) -> Any:
        from transformers import AutoConfig

        return self._load(AutoConfig)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if self.adapter and self.adapter.read_json("tokenizer_config.json"):
            return self.adapter.tokenizer()  # Fine-tuning often changes the chat template.
        return self._load(AutoTokenizer)

    def image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._load(AutoImageProcessor)

    def model(self, auto_class: Any, unused: tuple[str, ...] = (), **options: Any) -> Any:
        with quantised.as_quantisation_error(self.config(), self.settings):
            model, report = self._load(
                auto_class,
                use_safetensors=None if self.settings.allow_pickle else True,
                output_loading_info=True,
                **options,
            )
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            # transformers fills these in at random, and the model would answer with noise.
            raise SetupError(
                f"{self.settings.model_id} lacks {len(missing)} weights of a "
                f"{type(model).__name__}, such as {missing[0]}; it is damaged or was trained for "
                "another task"
            )
        if self.adapter:
            model = self.adapter._merge_into(model)
        return model.eval().requires_grad_(False)

    def _merge_into(self, model: Any) -> Any:
        with as_load_error(f"cannot merge the adapter {self.settings.model_id}"):
            from peft import PeftModel

            revision = self.settings.revision
            if not self.settings.allow_pickle:  # peft would fall back to a pickle without a word.
                self.file("adapter_model.safetensors")
            adapted = PeftModel.from_pretrained(model, self.location, revision=revision)
            return adapted.merge_and_unload()

    def _load(self, auto_class: Any, **options: Any) -> Any:
        with as_load_error(f"cannot load {self.settings.model_id}"):
            return auto_class.from_pretrained(
                self.location,
                revision=self.settings.revision,
                trust_remote_code=self.settings.trust_remote_code,
                **options,
            )
