#include "tests/zero/engine/lazy_disk.h"

#include <stdatomic.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

#define MAX_TRANSFERS 8 /* Of one tag. */
#define NAN_BYTE 0xff

typedef struct lazy_disk {
    cz_disk disk;
    atomic_bool is_broken;
    cz_transfer transfers[CZ_DISK_N_TAGS][MAX_TRANSFERS];
    size_t n_transfers[CZ_DISK_N_TAGS];
} lazy_disk;

static cz_status alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    (void)context;
    const size_t padded_nbytes = cz_round_up(nbytes, CZ_DISK_ALIGNMENT_NBYTES);
    *out = aligned_alloc(CZ_DISK_ALIGNMENT_NBYTES, padded_nbytes);
    if (!*out)
        return cz_fail(err, CZ_ERR_MEMORY, "the lazy disk is full");
    memset(*out, 0, padded_nbytes);
    return CZ_OK;
}

static void release(void *context, void *memory, size_t nbytes)
{
    (void)context, (void)nbytes;
    free(memory);
}

static cz_status copy(void *context, void *dst, const void *src, size_t nbytes, cz_copy_kind kind,
                      cz_stream *stream, cz_error *err)
{
    (void)kind, (void)stream;
    const lazy_disk *lazy = context;
    if (lazy->is_broken)
        return cz_fail(err, CZ_ERR_IO, "the lazy disk is broken");
    memcpy(dst, src, nbytes);
    return CZ_OK;
}

static cz_status start(void *context, const cz_transfer *transfer, size_t tag, cz_error *err)
{
    lazy_disk *lazy = context;
    const size_t bits = (uintptr_t)transfer->dst | (uintptr_t)transfer->src | transfer->nbytes;
    if (bits % CZ_DISK_ALIGNMENT_NBYTES != 0 || lazy->n_transfers[tag] == MAX_TRANSFERS)
        return cz_fail(err, CZ_ERR_ARGUMENT, "a transfer is misaligned, or one too many");
    memset(transfer->dst, NAN_BYTE, transfer->nbytes);
    lazy->transfers[tag][lazy->n_transfers[tag]++] = *transfer;
    return CZ_OK;
}

static cz_status finish(void *context, size_t tag, cz_error *err)
{
    lazy_disk *lazy = context;
    const size_t count = lazy->n_transfers[tag];
    lazy->n_transfers[tag] = 0;
    for (size_t i = 0; i < count; i++) {
        const cz_transfer *transfer = &lazy->transfers[tag][i];
        CZ_TRY(
            copy(lazy, transfer->dst, transfer->src, transfer->nbytes, transfer->kind, NULL, err));
    }
    return CZ_OK;
}

cz_status lazy_disk_open(const char *dir, const cz_disk **out, cz_error *err)
{
    (void)dir;
    lazy_disk *lazy = NULL;
    CZ_TRY(CZ_NEW(lazy, 1, err));
    lazy->disk =
        (cz_disk){.device = *cz_cpu_device(), .start = start, .finish = finish, .close = free};
    lazy->disk.device.context = lazy;
    lazy->disk.device.alloc = alloc;
    lazy->disk.device.free = release;
    lazy->disk.device.copy = copy;
    *out = &lazy->disk;
    return CZ_OK;
}

void lazy_disk_break(const cz_disk *disk)
{
    lazy_disk *lazy = disk->device.context;
    lazy->is_broken = true;
}
