"""The public C API, name for name. include/czero holds the contracts.

Text is bytes: see encode() and decode(). Handles are c_void_p. A struct keeps alive what is
assigned to its fields, but C keeps nothing alive: hold on to a callback while C may call it.
"""

# ruff: noqa: N801, ANN401

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_size_t
from ctypes import c_uint64 as u64
from typing import Any, ClassVar

from czero import errors
from czero._ffi import _load
from czero._remedies import in_pythons_terms

handle = ctypes.c_void_p

(
    CZ_OK,
    CZ_ERR_ARGUMENT,
    CZ_ERR_CONFIG,
    CZ_ERR_FORMAT,
    CZ_ERR_UNSUPPORTED,
    CZ_ERR_NOT_FOUND,
    CZ_ERR_IO,
    CZ_ERR_MEMORY,
    CZ_ERR_COMM,
    CZ_ERR_DEVICE,
    CZ_ERR_NUMERIC,
) = range(11)
CZ_FP32, CZ_BF16, CZ_FP16, CZ_FP64 = range(4)
CZ_INT64, CZ_INT32, CZ_INT16, CZ_INT8, CZ_UINT8, CZ_BOOL = range(4, 10)
CZ_ROLE_WEIGHT, CZ_ROLE_EXP_AVG, CZ_ROLE_EXP_AVG_SQ = range(3)
CZ_KIND_UNKNOWN, CZ_KIND_TRAINABLE, CZ_KIND_FROZEN, CZ_KIND_BUFFER = range(4)
CZ_STEP_APPLIED, CZ_STEP_OVERFLOW, CZ_STEP_EMPTY = range(3)
CZ_PHASE_ANY, CZ_PHASE_FORWARD, CZ_PHASE_BACKWARD = range(3)
CZ_PHASE_LAST_BACKWARD, CZ_PHASE_OUTSIDE = range(3, 5)
CZ_SAVE_NONE, CZ_SAVE_IN_FLIGHT, CZ_SAVE_COMMITTED, CZ_SAVE_FAILED = range(4)
CZ_ACTIVITY_IN_STEP, CZ_ACTIVITY_WORKING_ALONE, CZ_ACTIVITY_WAITING = range(3)
CZ_MAX_DIMS = 8
CZ_ANY_GPU = -1
CZ_AS_CONFIGURED = c_size_t(-1).value

# By cz_dtype: the name in PyTorch and, but for bfloat16, in NumPy.
_FLOAT_NAMES = ("float32", "bfloat16", "float16", "float64")
DTYPE_NAMES = (*_FLOAT_NAMES, "int64", "int32", "int16", "int8", "uint8", "bool")

EXCEPTIONS: dict[int, type[errors.Error]] = {
    CZ_ERR_ARGUMENT: errors.ArgumentError,
    CZ_ERR_CONFIG: errors.ConfigError,
    CZ_ERR_FORMAT: errors.FormatError,
    CZ_ERR_UNSUPPORTED: errors.UnsupportedError,
    CZ_ERR_NOT_FOUND: errors.NotFoundError,
    CZ_ERR_IO: errors.FileError,
    CZ_ERR_MEMORY: errors.OutOfMemoryError,
    CZ_ERR_COMM: errors.CommError,
    CZ_ERR_DEVICE: errors.DeviceError,
    CZ_ERR_NUMERIC: errors.NumericError,
}


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Struct(ctypes.Structure):
    """Starts as from its CZ_..._INIT macro. Fields are given by name."""

    defaults: ClassVar[dict[str, int]] = {}

    def __init__(self, **values: Any) -> None:
        kind = type(self)
        if unknown := [name for name in values if not hasattr(kind, name)]:
            raise TypeError(f"{kind.__name__} has no field {unknown[0]!r}")
        size = {"size": ctypes.sizeof(self)} if hasattr(kind, "size") else {}
        super().__init__(**{**size, **self.defaults, **values})


class cz_error(ctypes.Structure):
    _fields_ = _fields(status=c_int, message=c_char * 4092)


_err = POINTER(cz_error)
_out = POINTER(handle)


class cz_shape(Struct):
    _fields_ = _fields(n_dims=c_size_t, dims=c_size_t * CZ_MAX_DIMS)

    @classmethod
    def of(cls, dims: Sequence[int]) -> "cz_shape":
        if len(dims) > CZ_MAX_DIMS:
            raise errors.UnsupportedError(
                f"a tensor of shape {tuple(dims)} has more than {CZ_MAX_DIMS} dimensions"
            )
        return cls(n_dims=len(dims), dims=tuple(dims))

    def to_tuple(self) -> tuple[int, ...]:
        return tuple(self.dims[: self.n_dims])


class cz_entry(Struct):
    _fields_ = _fields(
        size=c_size_t,
        name=c_char_p,
        role=c_int,
        kind=c_int,
        dtype=c_int,
        shape=cz_shape,
        tied_to=c_char_p,
        key=c_size_t,
        origin=c_char_p,
        n_updates=u64,
    )


class cz_swap(Struct):
    _fields_ = _fields(
        send=handle,
        send_nbytes=c_size_t,
        to_rank=c_size_t,
        receive=handle,
        receive_nbytes=c_size_t,
        from_rank=c_size_t,
    )


ReadFn = CFUNCTYPE(c_int, handle, POINTER(cz_entry), c_size_t, c_size_t, handle, _err)
CloseFn = CFUNCTYPE(None, handle)
WarnFn = CFUNCTYPE(None, handle, c_char_p)
AllGatherFn = CFUNCTYPE(c_int, handle, handle, handle, c_size_t, _err)
SwapFn = CFUNCTYPE(c_int, handle, POINTER(cz_swap), _err)
AnnounceFn = CFUNCTYPE(c_int, handle, c_int, _err)
ListenFn = CFUNCTYPE(c_int, handle, POINTER(c_size_t), POINTER(c_int), _err)
TakeFn = CFUNCTYPE(c_int, handle, c_size_t, c_size_t, c_bool, _out, _err)
GiveFn = CFUNCTYPE(None, handle, c_size_t, handle)


class cz_source(Struct):
    _fields_ = _fields(size=c_size_t, name=c_char_p, context=handle, read=ReadFn, close=CloseFn)


class cz_destination(Struct):
    _fields_ = _fields(entry=POINTER(cz_entry), dtype=c_int, data=handle)


class cz_export_options(Struct):
    _fields_ = _fields(
        size=c_size_t,
        dtype=c_int,
        keep_dtypes=c_bool,
        skip_ties=c_bool,
        no_sync=c_bool,
        safe_serialization=c_bool,
        max_shard_nbytes=c_size_t,
    )


class cz_attachment(Struct):
    _fields_ = _fields(name=c_char_p, data=handle, nbytes=c_size_t)


class cz_weights_options(Struct):
    _fields_ = _fields(
        size=c_size_t,
        base=c_char_p,
        strip_prefix=c_char_p,
        exclude_frozen=c_bool,
        allow_missing=c_bool,
        merge_lora=c_bool,
        as_state_dict=c_bool,
        warn=WarnFn,
        context=handle,
    )


class cz_transport(Struct):
    _fields_ = _fields(
        size=c_size_t,
        rank=c_size_t,
        n_ranks=c_size_t,
        max_nbytes=c_size_t,
        chunk_nbytes=c_size_t,
        context=handle,
        all_gather=AllGatherFn,
        swap=SwapFn,
        close=CloseFn,
        announce=AnnounceFn,
        listen=ListenFn,
    )
    defaults: ClassVar = {"n_ranks": 1, "max_nbytes": 1 << 30, "chunk_nbytes": 1 << 20}


class cz_timeout(Struct):
    _fields_ = _fields(
        size=c_size_t, seconds=c_double, setting=c_char_p, end_process=WarnFn, context=handle
    )
    defaults: ClassVar = {"seconds": 1800}


class cz_config_argument(Struct):
    _fields_ = _fields(key=c_char_p, name=c_char_p, value=c_double, text=c_char_p, given=c_bool)


class cz_fill_options(Struct):
    _fields_ = _fields(
        size=c_size_t,
        arguments=POINTER(cz_config_argument),
        n_arguments=c_size_t,
        n_ranks=c_size_t,
        defaults_must_agree=c_bool,
        has_own_optimizer=c_bool,
    )
    defaults: ClassVar = {"n_ranks": 1}


class cz_group(Struct):
    _fields_ = _fields(size=c_size_t, rate_factor=c_double, decay_factor=c_double)
    defaults: ClassVar = {"rate_factor": 1, "decay_factor": 1}


class cz_param(Struct):
    _fields_ = _fields(
        size=c_size_t, name=c_char_p, shape=cz_shape, group=c_size_t, unit=c_size_t, frozen=c_bool
    )


class cz_allocator(Struct):
    _fields_ = _fields(size=c_size_t, context=handle, take=TakeFn, give=GiveFn)


class cz_engine_options(Struct):
    _fields_ = _fields(
        size=c_size_t,
        config=handle,
        params=handle,
        comm=handle,
        gpu=handle,
        weights=handle,
        resume=handle,
        allocator=POINTER(cz_allocator),
        spill_dir=c_char_p,
        caller_nbytes=c_size_t,
        evaluate_only=c_bool,
        reserve_snapshot=c_bool,
        handover_nbytes=c_size_t,
        max_gpu_nbytes=c_size_t,
        lends_gradients=c_bool,
        max_retained_nbytes=c_size_t,
    )


class cz_engine_info(Struct):
    _fields_ = _fields(
        size=c_size_t,
        dtype=c_int,
        loss_scale=c_double,
        n_steps=u64,
        n_skipped=u64,
        numel=c_size_t,
        trainable_numel=c_size_t,
        weight_nbytes=c_size_t,
        gradient_nbytes=c_size_t,
        state_nbytes=c_size_t,
        working_nbytes=c_size_t,
        gpu_nbytes=c_size_t,
        snapshot_nbytes=c_size_t,
        warning=c_char_p,
        kernel=c_char_p,
        config=c_char_p,
        shards_weights=c_bool,
        overlaps_update=c_bool,
        disk_nbytes=c_size_t,
        borrows_gradients=c_bool,
        accumulates_in_place=c_bool,
    )


class cz_freeze_change(Struct):
    _fields_ = _fields(name=c_char_p, frozen=c_bool)


class cz_gradient(Struct):
    _fields_ = _fields(data=handle, add=c_bool)


class cz_sum_part(Struct):
    _fields_ = _fields(data=handle, numel=c_size_t, dtype=c_int, on_host=c_bool)


class cz_update_numbers(Struct):
    _fields_ = _fields(
        size=c_size_t,
        learning_rate=c_double,
        weight_decay=c_double,
        beta1=c_double,
        beta2=c_double,
        eps=c_double,
    )


class cz_step_result(Struct):
    _fields_ = _fields(
        size=c_size_t,
        outcome=c_int,
        grad_norm=c_double,
        clip_factor=c_double,
        learning_rate=c_double,
        notice=c_char_p,
    )


class cz_save_options(Struct):
    _fields_ = _fields(
        size=c_size_t,
        dir=c_char_p,
        tag=c_char_p,
        user_state=c_char_p,
        attachments=POINTER(cz_attachment),
        n_attachments=c_size_t,
        buffers=handle,
        keep=c_size_t,
        background=c_bool,
        exclude_frozen=c_bool,
        exclude_moments=c_bool,
        spared_tag=c_char_p,
    )


class cz_save_result(Struct):
    _fields_ = _fields(
        size=c_size_t,
        state=c_int,
        tag=c_char_p,
        n_steps=u64,
        in_background=c_bool,
        pause_seconds=c_double,
        seconds=c_double,
    )


class cz_load_options(Struct):
    _fields_ = _fields(
        size=c_size_t,
        weights=handle,
        resume=handle,
        partial=c_bool,
        reset_moments=c_bool,
        keep_schedule=c_bool,
        with_moments=c_bool,
    )


class cz_stage_call(Struct):
    _fields_ = _fields(
        micro_batch=c_size_t,
        slot=c_size_t,
        input=handle,
        input_nbytes=c_size_t,
        output=handle,
        output_nbytes=c_size_t,
    )


StageFn = CFUNCTYPE(c_int, handle, POINTER(cz_stage_call), _err)


class cz_pipeline_pass(Struct):
    _fields_ = _fields(
        size=c_size_t, n_micro_batches=c_size_t, context=handle, forward=StageFn, backward=StageFn
    )


def _fallible(*arguments: Any) -> tuple[Any, ...]:
    return (c_int, *arguments, _err)


_entry = POINTER(cz_entry)

# The result's type, then the arguments'.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cz_error_set": (None, _err, c_int, c_char_p),
    "cz_dtype_nbytes": (c_size_t, c_int),
    "cz_dtype_name": (c_char_p, c_int),
    "cz_convert": (None, handle, c_int, handle, c_int, c_size_t),
    "cz_version": (c_char_p,),
    "cz_table_create": _fallible(POINTER(cz_source), _out),
    "cz_table_add": _fallible(handle, _entry),
    "cz_table_open": _fallible(c_char_p, _out),
    "cz_table_close": (None, handle),
    "cz_table_n_entries": (c_size_t, handle),
    "cz_table_entry": (_entry, handle, c_size_t),
    "cz_table_find": (_entry, handle, c_char_p, c_int),
    "cz_table_read": _fallible(handle, _entry, c_size_t, c_size_t, c_int, handle),
    "cz_table_read_whole": _fallible(handle, POINTER(cz_destination), c_size_t),
    "cz_table_export": _fallible(handle, c_char_p, POINTER(cz_export_options)),
    "cz_ckpt_open": _fallible(c_char_p, c_char_p, _out),
    "cz_ckpt_close": (None, handle),
    "cz_ckpt_table": (handle, handle),
    "cz_ckpt_dir": (c_char_p, handle),
    "cz_ckpt_user_state": (c_char_p, handle),
    "cz_ckpt_step": (u64, handle),
    "cz_ckpt_attachment": _fallible(handle, c_char_p, POINTER(cz_attachment)),
    "cz_ckpt_weights": _fallible(handle, POINTER(cz_weights_options), _out),
    "cz_comm_create": _fallible(POINTER(cz_transport), _out),
    "cz_comm_destroy": (None, handle),
    "cz_comm_rank": (c_size_t, handle),
    "cz_comm_n_ranks": (c_size_t, handle),
    "cz_comm_set_stages": _fallible(handle, c_size_t),
    "cz_comm_stage": (c_size_t, handle),
    "cz_comm_set_timeout": _fallible(handle, POINTER(cz_timeout)),
    "cz_comm_set_activity": (c_int, handle, c_int),
    "cz_comm_is_broken": (c_bool, handle),
    "cz_comm_n_exchanges": (u64, handle),
    "cz_comm_sum": _fallible(handle, POINTER(c_double), c_size_t),
    "cz_comm_agree": _fallible(handle, c_int),
    "cz_config_load": _fallible(c_char_p, _out),
    "cz_config_parse": _fallible(c_char_p, _out),
    "cz_config_destroy": (None, handle),
    "cz_config_fill": _fallible(handle, c_char_p, c_char_p, c_char_p),
    "cz_config_fill_auto": _fallible(handle, POINTER(cz_fill_options)),
    "cz_config_get": (c_char_p, handle, c_char_p),
    "cz_config_warnings": (c_char_p, handle),
    "cz_gpu_open": _fallible(handle, c_int, _out),
    "cz_gpu_close": (None, handle),
    "cz_gpu_name": (c_char_p, handle),
    "cz_gpu_stream": (handle, handle),
    "cz_params_create": _fallible(_out),
    "cz_params_destroy": (None, handle),
    "cz_params_add_group": _fallible(handle, POINTER(cz_group)),
    "cz_params_add": _fallible(handle, POINTER(cz_param)),
    "cz_params_tie": _fallible(handle, c_size_t, c_char_p),
    "cz_params_place": _fallible(handle, c_size_t, c_size_t),
    "cz_params_freeze": _fallible(handle, c_char_p, c_bool),
    "cz_params_get": (c_bool, handle, c_size_t, POINTER(cz_param)),
    "cz_engine_create": _fallible(POINTER(cz_engine_options), _out),
    "cz_engine_destroy": (None, handle),
    "cz_engine_get_info": (None, handle, POINTER(cz_engine_info)),
    "cz_engine_params": (handle, handle),
    "cz_engine_freeze": _fallible(handle, POINTER(cz_freeze_change), c_size_t),
    "cz_engine_acquire": _fallible(handle, c_size_t),
    "cz_engine_release": _fallible(handle, c_size_t),
    "cz_engine_prefetch": _fallible(handle, c_size_t),
    "cz_engine_drop_idle": _fallible(handle),
    "cz_engine_weight": (handle, handle, c_size_t),
    "cz_engine_keep_weight": _fallible(handle, c_size_t),
    "cz_engine_gradient": _fallible(handle, c_size_t, POINTER(cz_gradient)),
    "cz_engine_give_gradients": _fallible(handle, POINTER(c_size_t), POINTER(handle), c_size_t),
    "cz_engine_reduce": _fallible(handle, c_size_t),
    "cz_engine_discard": _fallible(handle, POINTER(c_size_t), c_size_t, c_bool),
    "cz_engine_open_sum": _fallible(handle, POINTER(cz_sum_part)),
    "cz_engine_end_pass": _fallible(handle),
    "cz_engine_run_pipeline": _fallible(handle, POINTER(cz_pipeline_pass)),
    "cz_engine_serve": _fallible(handle),
    "cz_engine_n_rounds": (u64, handle),
    "cz_engine_set_phase": _fallible(handle, c_int),
    "cz_engine_note_collectives": (None, handle, u64),
    "cz_engine_abort": _fallible(handle, c_int),
    "cz_engine_get_numbers": _fallible(handle, c_size_t, POINTER(cz_update_numbers)),
    "cz_engine_set_numbers": _fallible(handle, c_size_t, POINTER(cz_update_numbers)),
    "cz_engine_move_schedule": (None, handle, ctypes.c_int64),
    "cz_engine_step": _fallible(handle, POINTER(cz_step_result)),
    "cz_engine_save": _fallible(handle, POINTER(cz_save_options)),
    "cz_engine_poll_save": _fallible(handle, c_bool, POINTER(cz_save_result)),
    "cz_engine_load": _fallible(handle, POINTER(cz_load_options)),
    "cz_engine_open_table": _fallible(handle, _out),
}
MPI_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cz_mpi_is_launched": (c_bool,),
    "cz_comm_create_world": _fallible(_out),
}


def _declare(library: ctypes.CDLL, prototypes: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    for name, (result, *arguments) in prototypes.items():
        function = getattr(library, name, None)
        if function is None:
            raise ImportError(f"{library._name} has no {name}; build it from this package's source")
        function.restype, function.argtypes = result, arguments
    return library


lib = _declare(_load.load(_load.library_path()), PROTOTYPES)


@functools.cache
def mpi() -> ctypes.CDLL:
    """libczero_mpi. Only this needs MPI to be installed."""
    path = _load.library_path().with_name("libczero_mpi.so")
    return _declare(_load.load(path), MPI_PROTOTYPES)


def encode(text: str | os.PathLike[str] | None) -> bytes | None:
    """A name or a path for C, which would end it at a NUL."""
    if text is None:
        return None
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise errors.ArgumentError(f"{text!r} holds a NUL character; remove it")
    return encoded


def decode(text: bytes) -> str:
    return os.fsdecode(text)


class _Pending(threading.local):
    """What a callback raised, on its way through C."""

    exception: BaseException | None = None


_pending = _Pending()


def _finish(status: int, err: cz_error, own: BaseException | None) -> None:
    raised, _pending.exception = _pending.exception, None
    if own is not None:
        raise own
    if raised is not None:
        raise raised
    if status != CZ_OK:
        raise EXCEPTIONS[status](in_pythons_terms(err.message.decode(errors="replace")))


def call(function: Callable[..., int], *arguments: Any) -> None:
    """Calls a function whose last argument is a cz_error, and raises its failure.

    If a callback raised an exception meanwhile, that is raised again instead.
    """
    err = cz_error()
    status = function(*arguments, err)
    if status != CZ_OK or _pending.exception is not None:
        _finish(status, err, None)


def create(function: Callable[..., int], *arguments: Any) -> handle:
    """Like call(), for a function that gives a handle before its cz_error."""
    out = handle()
    call(function, *arguments, ctypes.byref(out))
    return out


def _describe(exception: BaseException, status: int, err: Any) -> int:
    known = [code for code, kind in EXCEPTIONS.items() if isinstance(exception, kind)]
    status = known[0] if known else status
    message = str(exception) if known else f"{type(exception).__name__}: {exception}"
    lib.cz_error_set(err, status, message.replace("%", "%%").encode(errors="replace"))
    return status


def propagate_failure(
    function: Callable[..., int], target: handle, failure: BaseException | None
) -> None:
    """Calls cz_comm_agree or cz_engine_abort with this rank's failure, if any.

    A rank that failed raises its own exception again, and the others one with its message.
    """
    err = cz_error()
    status = CZ_OK if failure is None else _describe(failure, CZ_ERR_ARGUMENT, err)
    _finish(function(target, status, err), err, failure)


def callback(kind: Any, function: Callable[..., None], status: int = CZ_ERR_ARGUMENT) -> Any:
    """Wraps `function` as a `kind`, such as ReadFn. It gets neither the context nor the cz_error.

    C sees an exception as `status`, unless it is czero's own, and call() raises it again.
    """
    fallible = kind._restype_ is not None

    def wrapper(_context: int | None, *arguments: Any) -> int | None:
        try:
            function(*(arguments[:-1] if fallible else arguments))
        except BaseException as exception:
            if _pending.exception is None:
                _pending.exception = exception
            return _describe(exception, status, arguments[-1]) if fallible else None
        return CZ_OK if fallible else None

    return kind(wrapper)
