#include "train/data/spill_buffer.h"

#include <errno.h>
#include <sys/mman.h>

#include "core/folders.h"
#include "core/memory.h"

const char *cz_spill_buffer_folder(const cz_spill_buffer *buffer)
{
    const char *dir = buffer->dir ? buffer->dir : getenv("TMPDIR");
    return dir && *dir ? dir : "/var/tmp";
}

static cz_status explain(const cz_spill_buffer *buffer, cz_status status, cz_error *err)
{
    cz_error_prefix(status, err, "keeping the tokens of a large dataset in %s%s",
                    cz_spill_buffer_folder(buffer),
                    buffer->dir ? "" : " (TMPDIR names another folder)");
    return status;
}

static cz_status spill(cz_spill_buffer *buffer, cz_error *err)
{
    if (!buffer->file) {
        CZ_TRY(cz_make_folders(cz_system_fs(), cz_spill_buffer_folder(buffer), err));
        CZ_TRY(cz_file_create_unnamed(cz_system_fs(), cz_spill_buffer_folder(buffer), &buffer->file,
                                      err));
    }
    CZ_TRY(cz_file_write(buffer->file, buffer->nbytes - buffer->held_nbytes, buffer->held,
                         buffer->held_nbytes, err));
    buffer->held_nbytes = 0;
    return CZ_OK;
}

cz_status cz_spill_buffer_extend(cz_spill_buffer *buffer, size_t nbytes, void **out, cz_error *err)
{
    if (buffer->held_nbytes > 0 && buffer->held_nbytes + nbytes > buffer->max_held_nbytes)
        CZ_TRY(explain(buffer, spill(buffer, err), err));
    CZ_TRY(CZ_RESERVE(buffer->held, buffer->capacity, buffer->held_nbytes + nbytes, err));
    *out = buffer->held + buffer->held_nbytes;
    buffer->held_nbytes += nbytes;
    buffer->nbytes += nbytes;
    return CZ_OK;
}

static cz_status map_file(cz_spill_buffer *buffer, cz_error *err)
{
    CZ_TRY(spill(buffer, err));
    /* A file server may only now say that it is full. */
    CZ_TRY(cz_file_sync(buffer->file, err));
    void *mapping =
        mmap(NULL, buffer->nbytes, PROT_READ, MAP_SHARED, cz_file_handle(buffer->file), 0);
    if (mapping == MAP_FAILED)
        return cz_errno_status(errno, "map", cz_file_path(buffer->file), err);
    (void)madvise(mapping, buffer->nbytes, MADV_RANDOM);
    buffer->mapping = mapping;
    free(buffer->held);
    buffer->held = NULL;
    return CZ_OK;
}

cz_status cz_spill_buffer_seal(cz_spill_buffer *buffer, cz_error *err)
{
    if (buffer->file)
        CZ_TRY(explain(buffer, map_file(buffer, err), err));
    buffer->bytes = buffer->file ? buffer->mapping : buffer->held;
    return CZ_OK;
}

void cz_spill_buffer_clear(cz_spill_buffer *buffer)
{
    if (buffer->mapping)
        munmap(buffer->mapping, buffer->nbytes);
    cz_file_close(buffer->file);
    free(buffer->held);
    *buffer = (cz_spill_buffer){0};
}
