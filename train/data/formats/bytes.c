#include "train/data/formats/bytes.h"

#include <string.h>
#include <zlib.h>

#include "core/memory.h"
#include "core/numbers.h"

#define GZIP_MAGIC "\x1f\x8b"
#define GZIP_WINDOW_BITS (16 + MAX_WBITS)

struct cz_bytes {
    cz_file *file;
    size_t offset;
    bool is_gzip;
    bool in_member;
    z_stream inflater;
    unsigned char *packed;
    size_t piece_nbytes;
};

static cz_status out_of_memory(const cz_bytes *bytes, cz_error *err)
{
    return cz_fail(err, CZ_ERR_MEMORY, "out of memory while unpacking %s; free some memory",
                   cz_file_path(bytes->file));
}

static cz_status start(cz_bytes *bytes, const cz_fs *fs, const char *path, cz_error *err)
{
    char magic[2] = "";
    CZ_TRY(cz_file_open(fs, path, &bytes->file, err));
    if (cz_file_nbytes(bytes->file) >= sizeof magic)
        CZ_TRY(cz_file_read(bytes->file, 0, magic, sizeof magic, err));
    if (memcmp(magic, GZIP_MAGIC, sizeof magic) != 0)
        return CZ_OK;
    CZ_TRY(CZ_NEW(bytes->packed, bytes->piece_nbytes, err));
    bytes->is_gzip = inflateInit2(&bytes->inflater, GZIP_WINDOW_BITS) == Z_OK;
    return bytes->is_gzip ? CZ_OK : out_of_memory(bytes, err);
}

cz_status cz_bytes_open(const cz_fs *fs, const char *path, size_t piece_nbytes, cz_bytes **out,
                        cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, 1, err));
    (*out)->piece_nbytes = piece_nbytes;
    const cz_status status = start(*out, fs, path, err);
    if (status != CZ_OK) {
        cz_bytes_close(*out);
        *out = NULL;
    }
    return status;
}

void cz_bytes_close(cz_bytes *bytes)
{
    if (!bytes)
        return;
    if (bytes->is_gzip)
        inflateEnd(&bytes->inflater);
    free(bytes->packed);
    cz_file_close(bytes->file);
    free(bytes);
}

static cz_status read_stored(cz_bytes *bytes, void *dst, size_t nbytes, size_t *n_read,
                             cz_error *err)
{
    *n_read = cz_min(nbytes, cz_file_nbytes(bytes->file) - bytes->offset);
    CZ_TRY(cz_file_read(bytes->file, bytes->offset, dst, *n_read, err));
    bytes->offset += *n_read;
    return CZ_OK;
}

/* gzread() will not do: it takes a later member with a damaged start for the end of the file, and
 * reports no error. */
static cz_status inflate_some(cz_bytes *bytes, cz_error *err)
{
    z_stream *z = &bytes->inflater;
    if (!bytes->in_member && *z->next_in == 0) { /* Padding, which gzip itself allows. */
        z->next_in++;
        z->avail_in--;
        return CZ_OK;
    }
    const int result = inflate(z, Z_NO_FLUSH);
    bytes->in_member = result != Z_STREAM_END;
    if (result == Z_OK || (result == Z_STREAM_END && inflateReset(z) == Z_OK))
        return CZ_OK;
    if (result == Z_MEM_ERROR)
        return out_of_memory(bytes, err);
    if (result == Z_BUF_ERROR)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s ends within its gzip data, so it was cut short; copy or download it "
                       "again",
                       cz_file_path(bytes->file));
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s: the gzip data is damaged before byte %s (%s); copy or download it again",
                   cz_file_path(bytes->file), cz_count_text(bytes->offset - z->avail_in).text,
                   z->msg ? z->msg : "no cause given");
}

static cz_status read_inflated(cz_bytes *bytes, void *dst, size_t nbytes, size_t *n_read,
                               cz_error *err)
{
    z_stream *z = &bytes->inflater;
    z->next_out = dst;
    z->avail_out = (uInt)nbytes;
    while (z->avail_out > 0) {
        if (z->avail_in == 0) {
            size_t n_packed;
            CZ_TRY(read_stored(bytes, bytes->packed, bytes->piece_nbytes, &n_packed, err));
            z->next_in = bytes->packed;
            z->avail_in = (uInt)n_packed;
        }
        if (z->avail_in == 0 && !bytes->in_member)
            break;
        CZ_TRY(inflate_some(bytes, err));
    }
    *n_read = nbytes - z->avail_out;
    return CZ_OK;
}

cz_status cz_bytes_read(cz_bytes *bytes, size_t nbytes, cz_string *out, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(out->data, out->capacity, out->length + nbytes + 1, err));
    char *dst = out->data + out->length;
    size_t n_read;
    CZ_TRY(bytes->is_gzip ? read_inflated(bytes, dst, nbytes, &n_read, err)
                          : read_stored(bytes, dst, nbytes, &n_read, err));
    dst[n_read] = '\0';
    out->length += n_read;
    return CZ_OK;
}

bool cz_bytes_are_inflated(const cz_bytes *bytes)
{
    return bytes->is_gzip;
}

double cz_bytes_fraction_read(const cz_bytes *bytes)
{
    const size_t nbytes = cz_file_nbytes(bytes->file);
    return nbytes > 0 ? (double)(bytes->offset - bytes->inflater.avail_in) / (double)nbytes : 1;
}
