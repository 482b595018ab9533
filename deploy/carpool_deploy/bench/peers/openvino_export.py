"""Exports a checkpoint with OpenVINO's own tools. It runs in the exporter's environment."""

import shutil
import sys
from pathlib import Path

import nncf  # type: ignore[import-not-found]
import openvino
from optimum.exporters.openvino import main_export  # type: ignore[import-not-found]
from optimum.intel import OVConfig  # type: ignore[import-not-found]

_MODEL_FILE = "openvino_model.xml"


def export(checkpoint: str, folder: Path) -> None:
    f16, int8 = folder / "f16", folder / "int8"
    main_export(
        checkpoint,
        f16,
        task="text-generation-with-past",
        ov_config=OVConfig(dtype="fp16"),
        convert_tokenizer=True,
    )
    shutil.copytree(f16, int8)
    compressed = nncf.compress_weights(openvino.Core().read_model(f16 / _MODEL_FILE))
    openvino.save_model(compressed, int8 / _MODEL_FILE)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
