#include "core/device/device.h"

#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"

static cz_status cpu_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    (void)context;
    return cz_pages_alloc(nbytes, out, err);
}

static void cpu_free(void *context, void *memory, size_t nbytes)
{
    (void)context;
    cz_pages_free(memory, nbytes);
}

static cz_status cpu_copy(void *context, void *dst, const void *src, size_t nbytes,
                          cz_copy_kind kind, cz_stream *stream, cz_error *err)
{
    (void)context, (void)kind, (void)stream, (void)err;
    memcpy(dst, src, nbytes);
    return CZ_OK;
}

static cz_status read_aside(void *context, void *dst, const void *src, size_t nbytes,
                            cz_stream *stream, cz_error *err)
{
    return cpu_copy(context, dst, src, nbytes, CZ_DEVICE_TO_HOST, stream, err);
}

static cz_status cpu_zero(void *context, void *dst, size_t nbytes, cz_stream *stream, cz_error *err)
{
    (void)context, (void)stream, (void)err;
    cz_zero_threaded(dst, nbytes);
    return CZ_OK;
}

static cz_status flag_non_finite(void *context, const void *src, cz_dtype dtype, size_t numel,
                                 bool *flag, cz_stream *stream, cz_error *err)
{
    (void)context, (void)stream, (void)err;
    *flag |= !cz_is_finite(src, dtype, numel);
    return CZ_OK;
}

/* The CPU does its work at once, which leaves nothing to order or to wait for. */

static cz_status create_stream(void *context, cz_stream **out, cz_error *err)
{
    (void)context, (void)err;
    *out = NULL;
    return CZ_OK;
}

static void destroy_stream(void *context, cz_stream *stream)
{
    (void)context, (void)stream;
}

static cz_status create_event(void *context, cz_event **out, cz_error *err)
{
    (void)context, (void)err;
    *out = NULL;
    return CZ_OK;
}

static void destroy_event(void *context, cz_event *event)
{
    (void)context, (void)event;
}

static cz_status record(void *context, cz_event *event, cz_stream *stream, cz_error *err)
{
    (void)context, (void)event, (void)stream, (void)err;
    return CZ_OK;
}

static cz_status wait(void *context, cz_stream *stream, cz_event *event, cz_error *err)
{
    return record(context, event, stream, err);
}

static cz_status finish_event(void *context, cz_event *event, cz_error *err)
{
    return record(context, event, NULL, err);
}

static cz_status finish_stream(void *context, cz_stream *stream, cz_error *err)
{
    return record(context, NULL, stream, err);
}

static cz_status query_stream(void *context, cz_stream *stream, bool *is_idle, cz_error *err)
{
    *is_idle = true;
    return finish_stream(context, stream, err);
}

static cz_status open_aside(void *context, const cz_device **out, cz_error *err)
{
    (void)context, (void)err;
    *out = cz_cpu_device();
    return CZ_OK;
}

static void close_aside(const cz_device *aside)
{
    (void)aside;
}

const cz_device *cz_cpu_device(void)
{
    static const cz_device device = {
        .name = "cpu",
        .alloc = cpu_alloc,
        .free = cpu_free,
        .copy = cpu_copy,
        .read_aside = read_aside,
        .zero = cpu_zero,
        .flag_non_finite = flag_non_finite,
        .create_stream = create_stream,
        .destroy_stream = destroy_stream,
        .create_event = create_event,
        .destroy_event = destroy_event,
        .record = record,
        .wait = wait,
        .finish_event = finish_event,
        .finish_stream = finish_stream,
        .query_stream = query_stream,
        .open_aside = open_aside,
        .close_aside = close_aside,
    };
    return &device;
}
