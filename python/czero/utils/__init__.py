"""What DeepSpeed keeps under this name."""

from czero._compat import _modules
from czero.utils import zero_to_fp32 as zero_to_fp32

__getattr__, __dir__ = _modules.accessors(__name__)
