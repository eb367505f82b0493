#include "zero/engine/shard_buffer.h"

static size_t range_nbytes(const cz_shard_buffer *shard, cz_range range)
{
    return cz_shard_buffer_nbytes(shard, cz_range_numel(range));
}

void cz_shard_buffer_free(cz_shard_buffer *shard)
{
    cz_buffer_free(&shard->buffer);
}

cz_status cz_shard_buffer_zero(const cz_shard_buffer *shard, cz_range range, cz_error *err)
{
    const cz_device *device = shard->buffer.device;
    if (cz_range_numel(range) == 0)
        return CZ_OK;
    return device->zero(device->context, cz_shard_buffer_at(shard, range.begin),
                        range_nbytes(shard, range), device->stream, err);
}

cz_status cz_shard_buffer_upload(const cz_shard_buffer *shard, cz_range range, const void *src,
                                 cz_error *err)
{
    const cz_device *device = shard->buffer.device;
    return cz_copy_now(device, cz_shard_buffer_at(shard, range.begin), src,
                       range_nbytes(shard, range), CZ_HOST_TO_DEVICE, err);
}

cz_status cz_shard_buffer_download(const cz_shard_buffer *shard, cz_range range, void *dst,
                                   cz_error *err)
{
    const cz_device *device = shard->buffer.device;
    return cz_copy_now(device, dst, cz_shard_buffer_at(shard, range.begin),
                       range_nbytes(shard, range), CZ_DEVICE_TO_HOST, err);
}
