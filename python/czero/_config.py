"""A DeepSpeed config, from a dict or a file."""

import json
import os
import weakref
from collections.abc import Mapping
from typing import Any

from czero._ffi import _c
from czero._ffi._c import lib
from czero.errors import ConfigError

Source = Mapping[str, Any] | str | os.PathLike[str]


def _plain(value: Any) -> Any:  # noqa: ANN401
    """What JSON makes of the values that dicts hold in practice: paths, and NumPy's numbers."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigError(f"the config holds {value!r}, which JSON cannot; use a number or a string")


def _json(value: object) -> bytes:
    return json.dumps(value, default=_plain, indent=1).encode()


class Config:
    def __init__(self, source: Source) -> None:
        if isinstance(source, Mapping):
            self.handle = _c.create(lib.cz_config_parse, _json(source))
        elif isinstance(source, str | os.PathLike):
            self.handle = _c.create(lib.cz_config_load, _c.encode(source))
        else:
            raise ConfigError(f"config is a {type(source).__name__}; give a dict or a file's path")
        self.source = source
        weakref.finalize(self, lib.cz_config_destroy, self.handle)

    def get(self, key: str) -> Any:  # noqa: ANN401
        """None if the key is absent or "auto"."""
        text = lib.cz_config_get(self.handle, key.encode())
        value = json.loads(text) if text else None
        return None if value == "auto" else value

    def fill(self, key: str, value: object, origin: str) -> None:
        _c.call(lib.cz_config_fill, self.handle, key.encode(), _json(value), origin.encode())

    def warnings(self) -> list[str]:
        return _c.decode(lib.cz_config_warnings(self.handle)).splitlines()
