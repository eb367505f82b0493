"""czero._ffi._c against the headers: the C compiler judges every size, offset and type."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from czero import errors
from czero._ffi import _c

INCLUDE = Path(__file__).parents[3] / "include"
HEADERS = "".join(path.read_text() for path in sorted(INCLUDE.glob("czero/*.h")))
HEADERS = re.sub(r"/\*.*?\*/|\\\n", "", HEADERS, flags=re.DOTALL)
STRUCTS = dict(re.findall(r"typedef struct (\w+) \{(.*?)\} \1;", HEADERS, re.DOTALL))
ENUMS = dict(re.findall(r"typedef enum (\w+) \{(.*?)\} \1;", HEADERS, re.DOTALL))
FUNCTIONS = re.findall(r"^CZ_API ([\w *]+?)(cz_\w+)\((.*?)\)", HEADERS, re.DOTALL | re.MULTILINE)
SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    **dict.fromkeys(ENUMS, ctypes.c_int),
}


def type_of(declaration):
    """The ctypes type for "const char *name" and the like."""
    base = re.search(r"\w+", declaration.replace("const ", ""))[0]
    depth = declaration.count("*")
    if base == "char" and depth:
        kind, depth = ctypes.c_char_p, depth - 1
    elif base in STRUCTS:
        kind = getattr(_c, base)
    elif depth and SCALARS.get(base) is None:
        kind, depth = ctypes.c_void_p, depth - 1
    else:
        kind = SCALARS[base]
    for _ in range(depth):
        kind = ctypes.POINTER(kind)
    return kind


def prototype_of(result, arguments):
    parts = [part.strip() for part in arguments.split(",")]
    return (type_of(result), *(type_of(part) for part in parts if part not in ("void", "...")))


def field_of(declaration):
    if function := re.fullmatch(r"(.*?)\(\*(\w+)\)\((.*)\)", declaration, re.DOTALL):
        return function[2], ctypes.CFUNCTYPE(*prototype_of(function[1], function[3]))
    name, length = re.search(r"(\w+)(?:\[(\w+)\])?$", declaration).groups()
    kind = type_of(declaration)
    return name, kind * int(getattr(_c, length, length)) if length else kind


def test_functions_match():
    declared = {name: prototype_of(result, arguments) for result, name, arguments in FUNCTIONS}
    assert declared == _c.PROTOTYPES | _c.MPI_PROTOTYPES


def test_fields_match():
    assert set(STRUCTS) == {name for name in dir(_c) if name.startswith("cz_")}
    for name, body in STRUCTS.items():
        declared = [field_of(part.strip()) for part in body.split(";")[:-1]]
        assert declared == getattr(_c, name)._fields_


def test_layouts_constants_and_defaults_match(tmp_path):
    macros = ("CZ_MAX_DIMS", "CZ_ANY_GPU", "CZ_AS_CONFIGURED")
    constants = {*macros, *re.findall(r"CZ_\w+", " ".join(ENUMS.values()))}
    assert constants == {name for name in dir(_c) if name.startswith("CZ_")}
    lines = [f"assert({name} == {getattr(_c, name)}ull);" for name in constants]
    for name in STRUCTS:
        kind = getattr(_c, name)
        lines.append(f"assert(sizeof({name}) == {ctypes.sizeof(kind)});")
        initial = f"{name.upper()}_INIT" if hasattr(kind, "size") else "{0}"
        lines.append(f"static {name} a_{name} = {initial};")
        lines += [
            f"assert(offsetof({name}, {field}) == {getattr(kind, field).offset});"
            for field, _ in kind._fields_
        ]
        literal = "".join(f"\\{byte:o}" for byte in bytes(kind()))
        lines.append(f'assert(memcmp(&a_{name}, "{literal}", sizeof a_{name}) == 0);')
    includes = [f"#include <{name}.h>" for name in ("assert", "string", "czero/czero")]
    (tmp_path / "check.c").write_text("\n".join([*includes, "int main(void) {", *lines, "}"]))
    subprocess.run(["cc", "-I", INCLUDE, "check.c", "-o", "check"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "check"], check=True)


def test_every_status_and_dtype_has_its_name():
    assert sorted(_c.EXCEPTIONS) == list(range(1, ENUMS["cz_status"].count("CZ_")))
    short = [name.replace("bfloat", "bf").replace("float", "fp") for name in _c.DTYPE_NAMES]
    assert short == [name.lower() for name in re.findall(r"CZ_(\w+)", ENUMS["cz_dtype"])]


def test_a_failure_keeps_its_message(tmp_path):
    path = _c.encode(tmp_path / "100%s.json")
    err = _c.cz_error()
    _c.lib.cz_config_load(path, ctypes.c_void_p(), err)
    with pytest.raises(FileNotFoundError) as caught:
        _c.create(_c.lib.cz_config_load, path)
    assert isinstance(caught.value, errors.Error)
    assert str(caught.value) == err.message.decode()


@pytest.mark.parametrize("exception", [KeyError("%s%n"), KeyboardInterrupt()])
def test_a_callbacks_exception_comes_back_once(exception):
    def read(*_):
        raise exception

    source = _c.cz_source(name=b"source", read=_c.callback(_c.ReadFn, read))
    table = _c.create(_c.lib.cz_table_create, source)
    _c.call(_c.lib.cz_table_add, table, _c.cz_entry(name=b"a"))
    entry, value = _c.lib.cz_table_entry(table, 0), (ctypes.c_float * 1)()
    with pytest.raises(type(exception)) as caught:
        _c.call(_c.lib.cz_table_read, table, entry, 0, 1, _c.CZ_FP32, value)
    assert caught.value is exception
    _c.call(_c.lib.cz_table_add, table, _c.cz_entry(name=b"b"))
    _c.lib.cz_table_close(table)


def test_what_c_would_misread_is_refused():
    with pytest.raises(ValueError, match="NUL"):
        _c.encode("a\0b")
    with pytest.raises(TypeError, match="froze"):
        _c.cz_param(froze=True)
    with pytest.raises(errors.UnsupportedError, match="8 dimensions"):
        _c.cz_shape.of([1] * 9)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("czero.Checkpoint", r"ImportError: .*libcjson\.so\.999.*apt-get install libcjson1"),
        ("czero._programs.zero_ckpt()", r"^zero_ckpt: error: .*apt-get install libcjson1"),
        ("czero._programs.zero_train()", r"^zero_train: error: .* built without zero_train"),
    ],
)
def test_what_an_install_lacks_is_named(tmp_path, program, message):
    def link(*arguments):
        subprocess.run(["cc", "-shared", "-xc", os.devnull, *arguments], cwd=tmp_path, check=True)

    link("-Wl,-soname,libcjson.so.999", "-o", "libgone.so")
    for name in ("lib/libczero.so", "bin/zero_ckpt"):
        (tmp_path / name).parent.mkdir()
        link("-Wl,--no-as-needed", "-L.", "-lgone", "-o", name)
    environment = os.environ | {"CZERO_LIBRARY": str(tmp_path / "lib/libczero.so")}
    command = [sys.executable, "-c", f"import czero._programs; {program}"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert re.search(message, run.stderr)
