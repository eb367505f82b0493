"""Finds the C part of czero, and says what keeps it from running."""

import ctypes
import os
import re
import subprocess
import sysconfig
from pathlib import Path

# The Debian package that brings each library, under a name that stays from release to release.
_PACKAGES = {
    "libcjson": "libcjson1",
    "libcrypto": "libssl-dev",
    "libcurl": "libcurl4",
    "libdeflate": "libdeflate0",
    "libdnnl": "libdnnl-dev",
    "libgomp": "libgomp1",
    "libhdf5_serial": "libhdf5-dev",
    "libmpi": "openmpi-bin",
    "libpcre2-8": "libpcre2-8-0",
    "liburing": "liburing2",
    "libutf8proc": "libutf8proc-dev",
    "libz": "zlib1g",
}
_OPTIONAL = ("libczero_mpi.so", "zero_plan", "zero_train")


def library_path() -> Path:
    if named := os.environ.get("CZERO_LIBRARY"):
        return Path(named).absolute()
    # An editable install keeps the C part apart from the Python.
    folders = (Path(__file__).parents[1], Path(sysconfig.get_path("platlib"), "czero"))
    paths = [folder / "_native" / "lib" / "libczero.so" for folder in folders]
    return next(filter(Path.exists, paths), paths[0])


def program_path(name: str) -> Path:
    folder = library_path().parent
    # The library may be in lib/x86_64-linux-gnu.
    paths = [prefix / "bin" / name for prefix in (folder.parent, folder.parent.parent)]
    return next(filter(Path.exists, paths), paths[0])


def _missing_libraries(path: Path) -> list[str]:
    try:
        listing = subprocess.run(["ldd", path], capture_output=True, check=False).stdout
    except OSError:
        return []
    return sorted(set(re.findall(r"(\S+) => not found", os.fsdecode(listing))))


def find_fault(path: Path) -> str | None:
    """Why a library or a program cannot start, with the remedy."""
    if not path.exists() and path.name in _OPTIONAL:
        return (
            f"this czero was built without {path.name}; install libopenmpi-dev, openmpi-bin, "
            "libdnnl-dev, libpcre2-dev, libutf8proc-dev, libcurl4-openssl-dev and libssl-dev, and "
            "build it again, with pip's --no-cache-dir"
        )
    if not path.exists():
        return (
            f"{path} is missing; install czero with pip, or set CZERO_LIBRARY to the "
            "lib/libczero.so of a whole build"
        )
    missing = _missing_libraries(path)
    if not missing:
        return None
    stems = [name.partition(".so")[0] for name in missing]
    packages = " ".join(_PACKAGES[stem] for stem in stems if stem in _PACKAGES)
    command = f" (on Debian or Ubuntu: apt-get install {packages})" if packages else ""
    return (
        f"{path.name} needs system libraries that are missing: {', '.join(missing)}; install "
        f"them{command}, or if this system has other versions, install czero from its source"
    )


def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(find_fault(path) or f"cannot load {path}: {error}") from None
