#include "zero/engine/shard_buffer.h"

static size_t range_nbytes(cz_dtype dtype, cz_range range)
{
    return cz_range_numel(range) * cz_dtype_nbytes(dtype);
}

cz_status cz_slab_alloc(const cz_device *device, cz_dtype dtype, cz_range range, cz_slab *out,
                        cz_error *err)
{
    *out = (cz_slab){.dtype = dtype, .range = range};
    return cz_buffer_alloc(device, range_nbytes(dtype, range), &out->buffer, err);
}

void cz_slab_free(cz_slab *slab)
{
    cz_buffer_free(&slab->buffer);
}

cz_status cz_slab_zero(const cz_slab *slab, cz_range range, cz_error *err)
{
    const cz_device *device = slab->buffer.device;
    if (cz_range_numel(range) == 0)
        return CZ_OK;
    return device->zero(device->context, cz_slab_at(slab, range.begin),
                        range_nbytes(slab->dtype, range), device->stream, err);
}

cz_status cz_slab_upload(const cz_slab *slab, cz_range range, const void *src, cz_error *err)
{
    const cz_device *device = slab->buffer.device;
    return cz_copy_now(device, cz_slab_at(slab, range.begin), src, range_nbytes(slab->dtype, range),
                       CZ_HOST_TO_DEVICE, err);
}

cz_status cz_slab_download(const cz_slab *slab, cz_range range, void *dst, cz_error *err)
{
    const cz_device *device = slab->buffer.device;
    return cz_copy_now(device, dst, cz_slab_at(slab, range.begin), range_nbytes(slab->dtype, range),
                       CZ_DEVICE_TO_HOST, err);
}
