"""The version of DeepSpeed whose API czero follows. Libraries choose their calls by it."""

from importlib.metadata import distributions

from czero._run._command import PACKAGES

DEEPSPEED_VERSION = next(iter(distributions(name="deepspeed", path=[str(PACKAGES)]))).version
