#include "ckpt/export/zip_write.h"

#include <assert.h>
#include <string.h>

#include "core/crc.h"
#include "core/numbers.h"

#define LOCAL_SIGNATURE 0x04034b50
#define CENTRAL_SIGNATURE 0x02014b50
#define END64_SIGNATURE 0x06064b50
#define LOCATOR_SIGNATURE 0x07064b50
#define END_SIGNATURE 0x06054b50

#define PLAIN_VERSION 20
#define ZIP64_VERSION 45
#define ZIP64_EXTRA_ID 0x0001
#define PADDING_EXTRA_ID 0x4246 /* PyTorch's own. */
#define EXTRA_HEAD_NBYTES 4
#define LOCAL_HEAD_NBYTES 30
#define FIRST_DATE 0x21 /* 1 January 1980, so that files repeat byte for byte. */

/* A field with this value or more is in a zip64 record instead. */
#define MAX_32 UINT32_MAX

typedef struct record {
    unsigned char bytes[256];
    size_t nbytes;
} record;

typedef struct zip_member {
    const char *name;
    size_t nbytes;
    uint32_t crc;
    size_t header_offset;
} zip_member;

static void put(record *r, uint64_t value, size_t nbytes)
{
    for (size_t i = 0; i < nbytes; i++, value >>= 8)
        r->bytes[r->nbytes++] = (unsigned char)value;
}

static void put_text(record *r, const char *text)
{
    while (*text != '\0')
        put(r, (unsigned char)*text++, 1);
}

/* The fields that the local and the central header share. */
static void put_description(record *r, const zip_member *m, size_t extra_nbytes)
{
    const bool is_zip64 = m->nbytes >= MAX_32 || m->header_offset >= MAX_32;
    put(r, is_zip64 ? ZIP64_VERSION : PLAIN_VERSION, 2);
    put(r, 0, 6); /* No flags, stored, at midnight. */
    put(r, FIRST_DATE, 2);
    put(r, m->crc, 4);
    put(r, cz_min(m->nbytes, MAX_32), 4);
    put(r, cz_min(m->nbytes, MAX_32), 4);
    put(r, strlen(m->name), 2);
    put(r, extra_nbytes, 2);
}

/* Empty if no field needs it. */
static record zip64_extra(size_t nbytes, size_t header_offset)
{
    record r = {0};
    const size_t n_fields = (nbytes >= MAX_32 ? 2U : 0U) + (header_offset >= MAX_32 ? 1U : 0U);
    if (n_fields > 0) {
        put(&r, ZIP64_EXTRA_ID, 2);
        put(&r, 8 * n_fields, 2);
    }
    if (nbytes >= MAX_32) {
        put(&r, nbytes, 8);
        put(&r, nbytes, 8);
    }
    if (header_offset >= MAX_32)
        put(&r, header_offset, 8);
    return r;
}

static void put_record(record *r, const record *part)
{
    memcpy(r->bytes + r->nbytes, part->bytes, part->nbytes);
    r->nbytes += part->nbytes;
}

static record local_header(const zip_member *m)
{
    const record extra = zip64_extra(m->nbytes, 0);
    const size_t end =
        m->header_offset + LOCAL_HEAD_NBYTES + strlen(m->name) + extra.nbytes + EXTRA_HEAD_NBYTES;
    const size_t padding_nbytes = cz_round_up(end, CZ_ZIP_WRITE_ALIGN_NBYTES) - end;
    record r = {0};
    put(&r, LOCAL_SIGNATURE, 4);
    put_description(&r, m, extra.nbytes + EXTRA_HEAD_NBYTES + padding_nbytes);
    put_text(&r, m->name);
    put_record(&r, &extra);
    put(&r, PADDING_EXTRA_ID, 2);
    put(&r, padding_nbytes, 2);
    put(&r, 0, padding_nbytes);
    return r;
}

static record central_header(const zip_member *m)
{
    const record extra = zip64_extra(m->nbytes, m->header_offset);
    record r = {0};
    put(&r, CENTRAL_SIGNATURE, 4);
    put(&r, ZIP64_VERSION, 2);
    put_description(&r, m, extra.nbytes);
    put(&r, 0, 10); /* No comment, the first disk, no attributes. */
    put(&r, cz_min(m->header_offset, MAX_32), 4);
    put_text(&r, m->name);
    put_record(&r, &extra);
    return r;
}

/* As in PyTorch's files, the zip64 end records are there however small the archive is. */
static record end_records(size_t n_members, size_t directory_offset, size_t directory_nbytes)
{
    record r = {0};
    put(&r, END64_SIGNATURE, 4);
    put(&r, 44, 8); /* The size of the rest of this record. */
    put(&r, ZIP64_VERSION, 2);
    put(&r, ZIP64_VERSION, 2);
    put(&r, 0, 8); /* The first disk, twice. */
    put(&r, n_members, 8);
    put(&r, n_members, 8);
    put(&r, directory_nbytes, 8);
    put(&r, directory_offset, 8);

    put(&r, LOCATOR_SIGNATURE, 4);
    put(&r, 0, 4); /* The first disk, */
    put(&r, directory_offset + directory_nbytes, 8);
    put(&r, 1, 4); /* of one. */

    put(&r, END_SIGNATURE, 4);
    put(&r, 0, 4); /* The first disk, twice. */
    put(&r, cz_min(n_members, UINT16_MAX), 2);
    put(&r, cz_min(n_members, UINT16_MAX), 2);
    put(&r, cz_min(directory_nbytes, MAX_32), 4);
    put(&r, cz_min(directory_offset, MAX_32), 4);
    put(&r, 0, 2); /* No comment. */
    return r;
}

static cz_status write_at(cz_zip_writer *zip, size_t offset, const void *src, size_t nbytes,
                          cz_error *err)
{
    return zip->file ? cz_file_write(zip->file, offset, src, nbytes, err) : CZ_OK;
}

cz_status cz_zip_write_member(cz_zip_writer *zip, const char *name, size_t nbytes, uint32_t crc,
                              size_t *offset, cz_error *err)
{
    assert(strlen(name) <= CZ_ZIP_WRITE_MAX_NAME_NBYTES);
    const zip_member m = {name, nbytes, crc, zip->nbytes};
    const record local = local_header(&m);
    const record central = central_header(&m);
    *offset = m.header_offset + local.nbytes;
    zip->nbytes = *offset + nbytes;
    zip->n_members++;
    CZ_TRY(write_at(zip, m.header_offset, local.bytes, local.nbytes, err));
    return cz_string_append(&zip->directory, central.bytes, central.nbytes, err);
}

cz_status cz_zip_write_bytes(cz_zip_writer *zip, const char *name, const void *data, size_t nbytes,
                             cz_error *err)
{
    size_t offset = 0;
    CZ_TRY(cz_zip_write_member(zip, name, nbytes, cz_crc32(0, data, nbytes), &offset, err));
    return write_at(zip, offset, data, nbytes, err);
}

cz_status cz_zip_write_end(cz_zip_writer *zip, cz_error *err)
{
    const size_t offset = zip->nbytes;
    const record end = end_records(zip->n_members, offset, zip->directory.length);
    CZ_TRY(cz_string_append(&zip->directory, end.bytes, end.nbytes, err));
    zip->nbytes += zip->directory.length;
    return write_at(zip, offset, zip->directory.data, zip->directory.length, err);
}
