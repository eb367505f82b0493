"""A model's parameters as views of the engine's shards, gathered and reduced by hooks."""

from czero import _versions

_versions.require("torch")  # Before any of these modules looks for PyTorch's private names.
