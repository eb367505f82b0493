"""What pip puts on the path. Each becomes the C program of its name."""

import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

from czero._ffi import _load

# Where the libcurl in a wheel looks, since Debian built it, and where Red Hat and SUSE have theirs.
_OWN_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_OTHER_CERTIFICATES = (
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    f"{sys.prefix}/ssl/cacert.pem",  # Conda's
)


def restore_signals() -> None:
    """Python ignores these, and the program that it becomes would inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _offer_cuda_libraries() -> None:
    """PyTorch's packages have cuBLAS in nvidia/cublas/lib or, since CUDA 13, nvidia/cu13/lib."""
    found = [str(lib) for root in sys.path for lib in sorted(Path(root).glob("nvidia/*/lib"))]
    if folders := ":".join(filter(None, [os.environ.get("CZ_CUDA_LIBRARY_PATH"), *found])):
        os.environ["CZ_CUDA_LIBRARY_PATH"] = folders


def _offer_certificates() -> None:
    found = [path for path in _OTHER_CERTIFICATES if os.access(path, os.R_OK)]
    if found and not os.access(_OWN_CERTIFICATES, os.R_OK):
        os.environ.setdefault("SSL_CERT_FILE", found[0])


def become(name: str, arguments: list[str] | None = None) -> NoReturn:
    path = _load.program_path(name)
    if fault := _load.find_fault(path):
        sys.exit(f"{name}: error: {fault}")
    _offer_cuda_libraries()
    _offer_certificates()
    os.environ["CZERO_PYTHON"] = os.environ.get("CZERO_PYTHON") or sys.executable
    restore_signals()
    os.execv(path, [name, *(sys.argv[1:] if arguments is None else arguments)])


zero_ckpt = partial(become, "zero_ckpt")
zero_plan = partial(become, "zero_plan")
zero_to_fp32 = partial(become, "zero_to_fp32")
zero_train = partial(become, "zero_train")
