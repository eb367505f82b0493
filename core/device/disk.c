/* The disk's table of functions, and the places of its allocations in the file. */
#include "core/device/disk.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "core/device/disk_queue.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"

/* An address is this plus an offset in the file. Nothing is mapped there, so its use faults. */
#define FIRST_ADDRESS ((uintptr_t)1 << 55)
#define MAX_FILE_NBYTES FIRST_ADDRESS

typedef struct extent {
    size_t offset;
    size_t end;
} extent;

typedef struct disk_state {
    cz_disk disk;
    cz_disk_file *file;
    cz_disk_queue *queue;
    extent *extents; /* The allocations, in the file's order. */
    size_t n_extents;
    size_t extents_capacity;
    char warning[512];
} disk_state;

static size_t offset_of(const void *address)
{
    assert((uintptr_t)address >= FIRST_ADDRESS);
    return (uintptr_t)address - FIRST_ADDRESS;
}

/* Takes the first gap that is large enough. */
static cz_status disk_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    disk_state *state = context;
    *out = NULL;
    /* No disk has room for the largest size, which keeps the sums below from overflowing. */
    nbytes = cz_round_up(cz_min(cz_max(nbytes, 1), MAX_FILE_NBYTES), CZ_DISK_ALIGNMENT_NBYTES);
    CZ_TRY(CZ_RESERVE(state->extents, state->extents_capacity, state->n_extents + 1, err));

    size_t index = 0;
    size_t offset = 0;
    while (index < state->n_extents && state->extents[index].offset - offset < nbytes)
        offset = state->extents[index++].end;
    CZ_TRY(cz_disk_file_claim(state->file, offset, nbytes, err));

    extent *place = &state->extents[index];
    memmove(place + 1, place, (state->n_extents - index) * sizeof *place);
    *place = (extent){offset, offset + nbytes};
    state->n_extents++;
    *out = (void *)(FIRST_ADDRESS + offset); /* NOLINT(performance-no-int-to-ptr) */
    return CZ_OK;
}

static void disk_free(void *context, void *memory, size_t nbytes)
{
    (void)nbytes;
    disk_state *state = context;
    if (!memory)
        return;
    size_t index = 0;
    while (index < state->n_extents && state->extents[index].offset != offset_of(memory))
        index++;
    assert(index < state->n_extents);

    extent *place = &state->extents[index];
    cz_disk_file_release(state->file, place->offset, place->end - place->offset);
    state->n_extents--;
    memmove(place, place + 1, (state->n_extents - index) * sizeof *place);
}

static cz_status copy_within(cz_disk_file *file, size_t to, size_t from, size_t nbytes,
                             cz_error *err)
{
    void *chunk = NULL;
    cz_status status = CZ_OK;

    CZ_TRY(cz_pages_alloc(CZ_MIB, &chunk, err));
    for (size_t done = 0; done < nbytes; done += CZ_MIB) {
        const size_t part = cz_min(nbytes - done, CZ_MIB);
        CZ_TRY_CLEANUP(cz_disk_file_read(file, from + done, chunk, part, err));
        CZ_TRY_CLEANUP(cz_disk_file_write(file, to + done, chunk, part, err));
    }

cleanup:
    cz_pages_free(chunk, CZ_MIB);
    return status;
}

static cz_status disk_copy(void *context, void *dst, const void *src, size_t nbytes,
                           cz_copy_kind kind, cz_stream *stream, cz_error *err)
{
    (void)stream;
    const disk_state *state = context;
    if (kind == CZ_HOST_TO_DEVICE)
        return cz_disk_file_write(state->file, offset_of(dst), src, nbytes, err);
    if (kind == CZ_DEVICE_TO_HOST)
        return cz_disk_file_read(state->file, offset_of(src), dst, nbytes, err);
    return copy_within(state->file, offset_of(dst), offset_of(src), nbytes, err);
}

static cz_status read_aside(void *context, void *dst, const void *src, size_t nbytes,
                            cz_stream *stream, cz_error *err)
{
    return disk_copy(context, dst, src, nbytes, CZ_DEVICE_TO_HOST, stream, err);
}

static cz_status disk_zero(void *context, void *dst, size_t nbytes, cz_stream *stream,
                           cz_error *err)
{
    (void)stream;
    const disk_state *state = context;
    return cz_disk_file_write(state->file, offset_of(dst), NULL, nbytes, err);
}

static cz_status disk_start(void *context, const cz_transfer *transfer, size_t tag, cz_error *err)
{
    (void)err;
    const disk_state *state = context;
    assert(transfer->kind != CZ_DEVICE_TO_DEVICE);
    const bool reads = transfer->kind == CZ_DEVICE_TO_HOST;
    const cz_disk_request request = {
        .offset = offset_of(reads ? transfer->src : transfer->dst),
        .dst = reads ? transfer->dst : NULL,
        .src = reads ? NULL : transfer->src,
        .nbytes = transfer->nbytes,
        .tag = tag,
    };
    cz_disk_queue_start(state->queue, &request);
    return CZ_OK;
}

static cz_status disk_finish(void *context, size_t tag, cz_error *err)
{
    const disk_state *state = context;
    return cz_disk_queue_finish(state->queue, tag, err);
}

static void disk_close(void *context)
{
    disk_state *state = context;
    cz_disk_queue_destroy(state->queue);
    cz_disk_file_close(state->file);
    free(state->extents);
    free(state);
}

static const char *write_warning(disk_state *state, const char *dir)
{
    const int refusal = cz_disk_queue_refusal(state->queue);
    if (cz_lies_in_ram(dir))
        snprintf(state->warning, sizeof state->warning,
                 "%.300s lies in RAM (tmpfs or ramfs), and so does what is offloaded there; set "
                 "nvme_path to a folder on a local disk with ext4 or XFS",
                 dir);
    else if (refusal != 0)
        snprintf(state->warning, sizeof state->warning,
                 "io_uring is not available (%s), so the disk's reads and writes do not overlap "
                 "the update; allow it in the container's seccomp profile, or in the sysctl "
                 "kernel.io_uring_disabled",
                 strerror(refusal));
    else if (!cz_disk_file_is_direct(state->file))
        snprintf(state->warning, sizeof state->warning,
                 "the file system of %.300s has no direct I/O, so what is offloaded passes through "
                 "RAM; set nvme_path to a folder on a local disk with ext4 or XFS",
                 dir);
    return state->warning[0] ? state->warning : NULL;
}

cz_status cz_disk_open(const char *dir, const cz_disk **out, cz_error *err)
{
    disk_state *state = NULL;
    cz_status status;

    *out = NULL;
    CZ_TRY(CZ_NEW(state, 1, err));
    CZ_TRY_CLEANUP(cz_disk_file_create(dir, &state->file, err));
    CZ_TRY_CLEANUP(cz_disk_queue_create(state->file, &state->queue, err));

    /* As on the CPU, copies are done at once, so streams and events have nothing to do. */
    cz_device device = *cz_cpu_device();
    device.name = "nvme";
    device.context = state;
    device.alloc = disk_alloc;
    device.free = disk_free;
    device.copy = disk_copy;
    device.read_aside = read_aside;
    device.zero = disk_zero;
    device.flag_non_finite = NULL;
    state->disk = (cz_disk){
        .device = device,
        .warning = write_warning(state, dir),
        .start = disk_start,
        .finish = disk_finish,
        .close = disk_close,
    };
    *out = &state->disk;
    return CZ_OK;

cleanup:
    disk_close(state);
    return status;
}
