/* The byte ranges that a PyTorch file is made of, stored or deflated, and their checksums. */
#ifndef CZ_CKPT_FORMATS_TORCH_RECORDS_H
#define CZ_CKPT_FORMATS_TORCH_RECORDS_H

#include "core/files.h"

/* How the message about a damaged file ends. */
#define CZ_TORCH_DAMAGED "; restore it from a copy, or download it again"

typedef struct cz_storage_record {
    size_t offset; /* Of its zip header while `has_header`, and then of its data. */
    size_t nbytes;
    size_t packed_nbytes; /* What it takes in the file. */
    uint32_t crc;         /* 0: it has none. */
    bool has_header;
    bool is_deflated;
} cz_storage_record;

/* Start it zeroed but for the file, which it owns. */
typedef struct cz_records {
    cz_file *file;
    char *folder; /* That holds them in a zip, or NULL. */
    cz_storage_record *items;
    size_t count;
    size_t capacity;
    struct cz_record_check *checks; /* One for each record, while reads are checked. */
    bool is_checking;
    struct cz_inflater *inflater;
    char *scratch;
} cz_records;

void cz_records_clear(cz_records *records);
void cz_records_park(cz_records *records);

cz_status cz_records_add(cz_records *records, const cz_storage_record *record, cz_error *err);

/* The range must lie within the record. */
cz_status cz_records_read(cz_records *records, size_t index, size_t offset, void *dst,
                          size_t nbytes, cz_error *err);

/* Whether several threads may now read a record at once. */
bool cz_records_allow_threads(const cz_records *records, size_t index);

/* Checks a record's header, and its data if it has a checksum. */
cz_status cz_records_verify(cz_records *records, size_t index, cz_error *err);

/* See cz_torch_begin_checks(). */
void cz_records_begin_checks(cz_records *records);
cz_status cz_records_finish_checks(cz_records *records, cz_error *err);

/* An unsigned little-endian number of up to 8 bytes. */
static inline uint64_t cz_little_endian(const void *bytes, size_t nbytes)
{
    uint64_t value = 0;
    for (size_t i = 0; i < nbytes; i++)
        value |= (uint64_t)((const unsigned char *)bytes)[i] << (8 * i);
    return value;
}

#endif
