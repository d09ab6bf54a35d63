"""The files with which `mlflow.pyfunc.load_model` serves an export."""

import json
import shutil
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from arena_ray.models.instruction import Instruction
from arena_ray.models.source import Source

_LOADER = "registered_model"
_LIBRARIES = ("mlflow", "torch", "transformers", "peft", "accelerate")


def write_flavor(folder: Path, instruction: Instruction, base: Source | None, dtype: str, max_new_tokens: int) -> None:
    """They go beside a copy of the export's own files. An adapter is loaded on `base`."""
    from mlflow import pyfunc
    from mlflow.models import Model

    serving = {
        "turns": instruction.turns(),
        "slots": instruction.slots,
        "base": base.path if base else None,
        "revision": base.commit if base else None,
        "dtype": dtype,
        "max_new_tokens": max_new_tokens,
    }
    (folder / "serving.json").write_text(json.dumps(serving, indent=2), encoding="utf-8")
    pins = [f"{library}=={version(library).partition('+')[0]}\n" for library in _LIBRARIES]
    (folder / "requirements.txt").write_text("".join(pins), encoding="utf-8")
    (folder / "code").mkdir()
    shutil.copyfile(str(files("arena_ray.report") / f"assets/{_LOADER}.py"), folder / f"code/{_LOADER}.py")
    model = Model()
    pyfunc.add_to_model(model, loader_module=_LOADER, code="code")
    model.save(str(folder / "MLmodel"))
