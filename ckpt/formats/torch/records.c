#include "ckpt/formats/torch/records.h"

#include <assert.h>
#include <stdatomic.h>
#include <string.h>

#include "ckpt/formats/torch/inflater.h"
#include "ckpt/formats/torch/limits.h"
#include "core/crc.h"
#include "core/memory.h"
#include "core/parallel.h"

#define HEADER_NBYTES 30
/* Checked data is read in pieces that are still in the L2 cache when they are summed. */
#define PIECE_NBYTES (256 * CZ_KIB)
/* What one of many threads sums, through a buffer on its stack. */
#define SECTION_NBYTES CZ_MIB
#define STACK_NBYTES (64 * CZ_KIB)

/* The checksum of a record's first bytes. */
typedef struct cz_record_check {
    size_t nbytes;
    uint32_t crc;
    bool is_touched;
} check;

void cz_records_park(cz_records *records)
{
    cz_file_park(records->file);
    cz_inflater_free(records->inflater);
    records->inflater = NULL;
    free(records->scratch);
    records->scratch = NULL;
}

void cz_records_clear(cz_records *records)
{
    cz_inflater_free(records->inflater);
    free(records->scratch);
    free(records->checks);
    free(records->items);
    free(records->folder);
    cz_file_close(records->file);
    *records = (cz_records){0};
}

cz_status cz_records_add(cz_records *records, const cz_storage_record *record, cz_error *err)
{
    if (records->count == CZ_TORCH_MAX_RECORDS)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s holds more than the limit of %s records; save it in shards",
                       cz_file_path(records->file), cz_count_text(CZ_TORCH_MAX_RECORDS).text);
    CZ_TRY(CZ_RESERVE(records->items, records->capacity, records->count + 1, err));
    records->items[records->count++] = *record;
    return CZ_OK;
}

/* Only a record's own header tells how much padding comes before its data. */
static cz_status skip_header(cz_file *file, cz_storage_record *record, cz_error *err)
{
    if (!record->has_header)
        return CZ_OK;
    char header[HEADER_NBYTES];
    CZ_TRY(cz_file_read(file, record->offset, header, sizeof header, err));
    const size_t offset = record->offset + sizeof header + cz_little_endian(header + 26, 2) +
                          cz_little_endian(header + 28, 2);
    if (memcmp(header, "PK\3\4", 4) != 0 || offset + record->packed_nbytes > cz_file_nbytes(file))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is damaged: there is no valid zip header at byte %zu" CZ_TORCH_DAMAGED,
                       cz_file_path(file), record->offset);
    record->offset = offset;
    record->has_header = false;
    return CZ_OK;
}

static cz_status read_unchecked(cz_records *records, cz_storage_record *record, size_t offset,
                                void *dst, size_t nbytes, cz_error *err)
{
    CZ_TRY(skip_header(records->file, record, err));
    if (record->is_deflated)
        return cz_inflate(&records->inflater, records->file, record, offset, dst, nbytes, err);
    return cz_file_read(records->file, record->offset + offset, dst, nbytes, err);
}

/* Extends a sum to the first `end` bytes. */
static cz_status sum_up_to(cz_records *records, cz_storage_record *record, check *sum, size_t end,
                           cz_error *err)
{
    while (sum->nbytes < end) {
        if (!records->scratch)
            CZ_TRY(CZ_NEW(records->scratch, PIECE_NBYTES, err));
        const size_t nbytes = cz_min(PIECE_NBYTES, end - sum->nbytes);
        CZ_TRY(read_unchecked(records, record, sum->nbytes, records->scratch, nbytes, err));
        sum->crc = cz_crc32(sum->crc, records->scratch, nbytes);
        sum->nbytes += nbytes;
    }
    return CZ_OK;
}

static cz_status finish_sum(cz_records *records, cz_storage_record *record, check *sum,
                            cz_error *err)
{
    CZ_TRY(sum_up_to(records, record, sum, record->nbytes, err));
    if (sum->crc == record->crc)
        return CZ_OK;
    return cz_fail(
        err, CZ_ERR_FORMAT,
        "%s is damaged: the %zu bytes from byte %zu fail their checksum" CZ_TORCH_DAMAGED,
        cz_file_path(records->file), record->packed_nbytes, record->offset);
}

/* A gap is summed at once, however large: it must be read anyway, and this read then counts. */
static cz_status read_checked(cz_records *records, cz_storage_record *record, check *sum,
                              size_t offset, char *dst, size_t nbytes, cz_error *err)
{
    sum->is_touched = true;
    CZ_TRY(sum_up_to(records, record, sum, offset, err));
    const size_t end = offset + nbytes;
    const size_t summed_nbytes = cz_min(sum->nbytes, end) - offset;
    if (summed_nbytes > 0)
        CZ_TRY(read_unchecked(records, record, offset, dst, summed_nbytes, err));
    while (sum->nbytes < end) {
        char *piece = dst + (sum->nbytes - offset);
        const size_t piece_nbytes = cz_min(PIECE_NBYTES, end - sum->nbytes);
        CZ_TRY(read_unchecked(records, record, sum->nbytes, piece, piece_nbytes, err));
        sum->crc = cz_crc32(sum->crc, piece, piece_nbytes);
        sum->nbytes += piece_nbytes;
    }
    return sum->nbytes == record->nbytes ? finish_sum(records, record, sum, err) : CZ_OK;
}

cz_status cz_records_read(cz_records *records, size_t index, size_t offset, void *dst,
                          size_t nbytes, cz_error *err)
{
    cz_storage_record *record = &records->items[index];
    assert(offset <= record->nbytes && nbytes <= record->nbytes - offset);
    if (!records->is_checking || record->crc == 0)
        return read_unchecked(records, record, offset, dst, nbytes, err);
    if (!records->checks)
        CZ_TRY(CZ_NEW(records->checks, records->count, err));
    return read_checked(records, record, &records->checks[index], offset, dst, nbytes, err);
}

bool cz_records_allow_threads(const cz_records *records, size_t index)
{
    const cz_storage_record *record = &records->items[index];
    return !records->is_checking && !record->has_header && !record->is_deflated &&
           cz_file_allows_threads(records->file);
}

typedef struct threaded_sum {
    cz_file *file;
    const cz_storage_record *record;
    _Atomic uint32_t crc;
} threaded_sum;

static cz_status sum_section(void *state, size_t section, cz_error *err)
{
    threaded_sum *sum = state;
    const size_t end = cz_min((section + 1) * SECTION_NBYTES, sum->record->nbytes);
    char bytes[STACK_NBYTES];
    uint32_t crc = 0;
    for (size_t offset = section * SECTION_NBYTES; offset < end; offset += sizeof bytes) {
        const size_t nbytes = cz_min(sizeof bytes, end - offset);
        CZ_TRY(cz_file_read(sum->file, sum->record->offset + offset, bytes, nbytes, err));
        crc = cz_crc32(crc, bytes, nbytes);
    }
    atomic_fetch_xor(&sum->crc, cz_crc32_part(crc, sum->record->nbytes - end));
    return CZ_OK;
}

cz_status cz_records_verify(cz_records *records, size_t index, cz_error *err)
{
    cz_storage_record *record = &records->items[index];
    CZ_TRY(skip_header(records->file, record, err));
    if (record->crc == 0)
        return CZ_OK;
    check sum = {0};
    if (record->nbytes > SECTION_NBYTES && cz_records_allow_threads(records, index)) {
        threaded_sum whole = {records->file, record, 0};
        CZ_TRY(cz_parallel_for(cz_divide_up(record->nbytes, SECTION_NBYTES), sum_section, &whole,
                               err));
        sum = (check){.nbytes = record->nbytes, .crc = whole.crc};
    }
    return finish_sum(records, record, &sum, err);
}

void cz_records_begin_checks(cz_records *records)
{
    free(records->checks);
    records->checks = NULL;
    records->is_checking = true;
}

cz_status cz_records_finish_checks(cz_records *records, cz_error *err)
{
    cz_status status = CZ_OK;
    for (size_t i = 0; records->checks && i < records->count && status == CZ_OK; i++) {
        if (records->checks[i].is_touched)
            status = finish_sum(records, &records->items[i], &records->checks[i], err);
    }
    free(records->checks);
    records->checks = NULL;
    records->is_checking = false;
    return status;
}
