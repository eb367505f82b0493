"""What a SentenceTransformer's folder holds besides weights, under the names it has in a tag."""

import json
import tempfile
from pathlib import Path
from typing import Any

from torch import nn


def is_sentence_model(model: nn.Module) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return "sentence_transformers" in packages and hasattr(model, "_get_model_config")


def read(model: Any) -> dict[str, bytes]:  # noqa: ANN401
    """Its own save() would also write the weights, of which this rank may have only a shard."""
    listed = []
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        for index, (key, module) in enumerate(model.named_children()):
            kind = type(module)
            is_at_top = index == 0 and getattr(module, "save_in_root", False)
            path = "" if is_at_top else f"{index}_{kind.__name__}"
            entry = {"idx": index, "name": key, "path": path}
            entry["type"] = f"{kind.__module__}.{kind.__name__}"
            if arguments := (getattr(model, "module_kwargs", None) or {}).get(key):
                entry["kwargs"] = arguments
            listed.append(entry)
            (top / path).mkdir(exist_ok=True)
            if hasattr(module, "save_config"):
                module.save_config(str(top / path))
            if is_at_top and hasattr(getattr(module, "processor", None), "save_pretrained"):
                module.processor.save_pretrained(name)
        files = {
            ".".join(file.relative_to(top).parts): file.read_bytes()
            for file in sorted(top.rglob("*"))
            if file.is_file()
        }
    settings = model._get_model_config()
    files["modules.json"] = json.dumps(listed, indent=2).encode()
    files["config_sentence_transformers.json"] = json.dumps(settings, indent=2).encode()
    return files
