"""Finds and reads the config of a Hugging Face model, on this disk or on the hub."""

import json
import tempfile
from pathlib import Path
from typing import Any

from halfcheck import user_files
from halfcheck.errors import BadInput

FILE, MOST_MIB = "config.json", 16
GIVE = (
    f"Give a name on the Hugging Face hub, or a folder written by save_pretrained. With --shrink, its {FILE} is enough."
)


def locate(name: str) -> str:
    """Return a name on the hub as it is, and a path in full. A path without a usable config is refused."""
    path = Path(name).expanduser()
    if name and path.exists():
        _settings(path)
        return str(path.resolve())
    if name.startswith(("/", "./", "../", "~")):
        raise BadInput(f"there is no folder {name}. {GIVE}")
    return name


def read(transformers: Any, name: str) -> Any:
    """Return transformers' config of the model with this name on the hub, or in this folder."""
    if not (name and Path(name).exists()):
        return transformers.AutoConfig.from_pretrained(name)
    # transformers reads only plain UTF-8, so it is given a copy in that.
    with tempfile.TemporaryDirectory(prefix="halfcheck-") as folder:
        Path(folder, FILE).write_text(json.dumps(_settings(Path(name))))
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, name)) from None
    config.name_or_path = name
    return config


def _settings(path: Path) -> dict[str, Any]:
    path = path / FILE if path.is_dir() else path
    try:
        settings = user_files.load(path, json.loads, MOST_MIB)
    except BadInput as error:
        raise BadInput(f"{path}: {error}. {GIVE}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not (isinstance(settings, dict) and isinstance(settings.get("model_type"), str)):
        raise BadInput(f'{path} has no "model_type", so it is not the config of a model. {GIVE}')
    return settings
