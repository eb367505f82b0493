#include "train/model/staging.h"

#include "core/numbers.h"

/* This holds two million tokens. One more wait costs nothing next to computing them. */
#define MAX_NBYTES (64 * CZ_MIB)

typedef struct entry {
    double loss;
    char arrays[];
} entry;

static size_t entry_nbytes(size_t nbytes)
{
    return sizeof(entry) + cz_round_up(nbytes, sizeof(entry));
}

static entry *entry_at(const cz_staging *staging, size_t index)
{
    return (entry *)((char *)staging->entries.data + index * staging->entry_nbytes);
}

size_t cz_staging_nbytes(size_t nbytes, size_t n_batches)
{
    const size_t n_fitting = MAX_NBYTES / entry_nbytes(nbytes);
    return cz_max(cz_min(n_batches, n_fitting), 1) * entry_nbytes(nbytes);
}

static cz_status free_entries(cz_staging *staging, cz_error *err)
{
    const cz_device *device = staging->device;
    if (staging->n_used > 0)
        CZ_TRY(device->finish_event(device->context, staging->passed, err));
    for (size_t i = 0; i < staging->n_used; i++)
        staging->loss += entry_at(staging, i)->loss;
    staging->n_used = 0;
    return CZ_OK;
}

cz_status cz_staging_reserve(cz_staging *staging, size_t nbytes, size_t n_batches, cz_error *err)
{
    const cz_device *device = staging->device;
    if (entry_nbytes(nbytes) <= staging->entry_nbytes)
        return CZ_OK;
    if (!staging->passed)
        CZ_TRY(device->create_event(device->context, &staging->passed, err));
    CZ_TRY(free_entries(staging, err));
    cz_buffer_free(&staging->entries);
    staging->entry_nbytes = 0;
    /* Where pinning is refused, the copies make the host wait. */
    const size_t total_nbytes = cz_staging_nbytes(nbytes, n_batches);
    if (!device->pinned ||
        cz_buffer_alloc(device->pinned, total_nbytes, &staging->entries, err) != CZ_OK)
        CZ_TRY(cz_buffer_alloc(cz_cpu_device(), total_nbytes, &staging->entries, err));
    staging->entry_nbytes = entry_nbytes(nbytes);
    return CZ_OK;
}

void cz_staging_clear(cz_staging *staging)
{
    const cz_device *device = staging->device;
    free_entries(staging, NULL);
    cz_buffer_free(&staging->entries);
    device->destroy_event(device->context, staging->passed);
}

cz_status cz_staging_begin(cz_staging *staging, void **arrays, cz_error *err)
{
    if ((staging->n_used + 1) * staging->entry_nbytes > staging->entries.nbytes)
        CZ_TRY(free_entries(staging, err));
    entry *next = entry_at(staging, staging->n_used++);
    next->loss = 0;
    *arrays = next->arrays;
    return CZ_OK;
}

static cz_status copy(cz_staging *staging, void *dst, const void *src, size_t nbytes,
                      cz_copy_kind kind, cz_error *err)
{
    const cz_device *device = staging->device;
    CZ_TRY(device->copy(device->context, dst, src, nbytes, kind, device->stream, err));
    return device->record(device->context, staging->passed, device->stream, err);
}

cz_status cz_staging_upload(cz_staging *staging, void *dst, size_t nbytes, cz_error *err)
{
    const entry *last = entry_at(staging, staging->n_used - 1);
    return copy(staging, dst, last->arrays, nbytes, CZ_HOST_TO_DEVICE, err);
}

cz_status cz_staging_download_loss(cz_staging *staging, const double *loss, cz_error *err)
{
    entry *last = entry_at(staging, staging->n_used - 1);
    return copy(staging, &last->loss, loss, sizeof *loss, CZ_DEVICE_TO_HOST, err);
}

cz_status cz_staging_take_loss(cz_staging *staging, double *out, cz_error *err)
{
    CZ_TRY(free_entries(staging, err));
    *out = staging->loss;
    staging->loss = 0;
    return CZ_OK;
}
