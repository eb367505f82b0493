"""czero under DeepSpeed's name. Only `czero run` puts this package on the path."""

from czero._compat import _modules

__getattr__, __dir__ = _modules.accessors(__name__)
