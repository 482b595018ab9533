"""Every setting, and the order in which their sources count."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from carpool.errors import SetupError, nearest, quote, unknown

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENVIRONMENT_PREFIX = "OPTION_"

ReplyFormat = Literal["lmi", "tgi", "pipeline"]

# DJL's own keys that are spelled nearly like one of ours.
_DJL_KEYS = frozenset(
    {"device_id", "model_dir", "max_dynamic_batch_size", "pipeline_parallel_degree"}
)


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    model_id: str = _setting(
        DEFAULT_MODEL,
        "A hub id, a folder or `s3://bucket/prefix`. A bundle with a `config.json` at its root "
        "defaults to itself.",
        min_length=1,
    )
    revision: str | None = _setting(None, "The hub branch, tag or commit.")
    served_model_name: str | None = _setting(
        None, "The model's name in OpenAI replies. Unset: the hub id, or the folder's name."
    )
    trust_remote_code: bool = _setting(False, "Run Python code that comes with the model.")
    allow_pickle: bool = _setting(False, "Load weights that are not safetensors.")
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "`auto` takes a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto",
        "`auto` is float32 on a CPU, and bfloat16 on a GPU (float16 where it has no bfloat16). "
        "`fp32`, `bf16` and `fp16` work too.",
    )
    threads: PositiveInt | None = _setting(None, "CPU threads. Unset: one per core.")
    tensor_parallel_degree: PositiveInt | Literal["max"] = _setting(
        1, "The devices that share the model."
    )

    max_model_len: int | None = _setting(
        None, "The most tokens in a prompt plus its answer. Unset: the model's limit.", ge=2
    )
    default_max_new_tokens: PositiveInt | None = _setting(
        None,
        "New tokens when a request gives no length. Unset: 30, or 16 for completions and 1,024 "
        "for chat.",
    )
    truncate: bool = _setting(False, "Cut a prompt that is too long instead of refusing it.")
    reply_format: ReplyFormat = _setting("lmi", "The shape of replies to `inputs` bodies.")
    tgi_compat: bool = _setting(False, "LMI's name for `reply_format=tgi`.")

    max_batch_inputs: PositiveInt | None = _setting(
        None, "The most rows in one forward pass. Unset: 64 on a CPU, 256 on a GPU."
    )
    max_batch_tokens: PositiveInt | None = _setting(
        None,
        "The most tokens in one forward pass. Unset: 512 on a CPU (2,048 for a padded model), "
        "8,192 on a GPU.",
    )
    kv_cache_mb: float | None = _setting(
        None, "KV memory in MiB. Unset: sized from free memory.", gt=0, allow_inf_nan=False
    )
    max_queued_inputs: int = _setting(4096, "Inputs that may wait beyond a full batch.", ge=0)
    max_queued_tokens: PositiveInt = _setting(2_000_000, "Prompt tokens that may wait.")
    max_requests: PositiveInt = _setting(512, "Requests that may be open at once.")
    max_body_mb: PositiveInt = _setting(64, "The largest request body on the local port, in MiB.")

    packing: bool = _setting(True, "Pack tokens without padding. Off: the padded runner.")
    prefix_caching: bool = _setting(True, "Reuse the KV blocks of a prefix seen before.")
    lean_layers: bool = _setting(True, "Fuse the projections of Llama, Mistral and Qwen models.")
    prepack_weights: bool = _setting(True, "Lay weights out for the CPU's matrix kernels.")

    batch_size: int = _setting(
        1, "DJL: requests per dynamic batch. `--djl dynamic` makes it 8.", ge=1, le=999
    )
    max_batch_delay: int = _setting(100, "DJL: milliseconds to wait for a dynamic batch.", ge=0)
    max_rolling_batch_size: int = _setting(
        32, "DJL: requests that Java lets into rolling mode. The bundle sets 640.", ge=1, le=999
    )
    predict_timeout: PositiveInt = _setting(120, "DJL: seconds that one call may take.")

    @model_validator(mode="before")
    @classmethod
    def _accept_lmi_spellings(cls, values: dict[str, Any]) -> dict[str, Any]:
        dtypes = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
        if "dtype" in values:
            name = str(values["dtype"]).lower().removeprefix("torch.")
            values = {**values, "dtype": dtypes.get(name, name)}
        return values

    @property
    def inputs_format(self) -> ReplyFormat:
        chosen = "reply_format" in self.model_fields_set
        return "tgi" if self.tgi_compat and not chosen else self.reply_format

    @property
    def model_name(self) -> str:
        """The name that callers see, which is never a path on the server."""
        is_hub_id = self.model_id.count("/") == 1 and self.model_id[0].isalnum()
        short = self.model_id if is_hub_id else self.model_id.rstrip("/").rpartition("/")[2]
        return self.served_model_name or short


def from_environment() -> dict[str, str]:
    return {
        name.removeprefix(ENVIRONMENT_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(ENVIRONMENT_PREFIX) and value
    }


def resolve(overrides: Mapping[str, object], properties: Mapping[str, object]) -> Settings:
    """Overrides first, then `OPTION_*` variables, then `serving.properties`, then defaults."""
    for key in overrides:
        if key not in Settings.model_fields:
            raise SetupError(unknown("setting", key, Settings.model_fields))
    values: dict[str, object] = {}
    # The file and the environment also hold DJL's keys, so only a near miss is worth a word.
    for key, value in {**properties, **from_environment()}.items():
        if key in Settings.model_fields:
            values[key] = value.strip() if isinstance(value, str) else value
        elif key not in _DJL_KEYS and nearest(key, Settings.model_fields, cutoff=0.8):
            log.warning("Ignoring %s", unknown("setting", key, Settings.model_fields))
    try:
        return Settings.model_validate({**values, **overrides})
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Input ")
        raise SetupError(
            f"setting {first['loc'][0]} {problem}, not {quote(first['input'])}"
        ) from None
