/* The file is a sequence of TFRecords, each of which holds one protobuf message, an Event. */
#include "train/output/tensorboard.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core/folders.h"
#include "core/json.h"

/* A field starts with its number, times 8, plus its wire type. */
enum {
    VARINT = 0,
    FIXED64 = 1,
    NESTED = 2,
    FIXED32 = 5,

    EVENT_WALL_TIME = 1 * 8 + FIXED64,
    EVENT_STEP = 2 * 8 + VARINT,
    EVENT_FILE_VERSION = 3 * 8 + NESTED,
    EVENT_SUMMARY = 5 * 8 + NESTED,
    EVENT_SESSION_LOG = 7 * 8 + NESTED,
    SUMMARY_VALUE = 1 * 8 + NESTED,
    VALUE_TAG = 1 * 8 + NESTED,
    VALUE_SIMPLE = 2 * 8 + FIXED32,
    SESSION_STATUS = 1 * 8 + VARINT,
};

#define SESSION_START 1
#define MAX_TAG_NBYTES 64

/* Numbers of fixed width are little-endian, as the host's are. */
typedef struct message {
    unsigned char bytes[4 * MAX_TAG_NBYTES];
    size_t nbytes;
} message;

static void put_bytes(message *m, const void *bytes, size_t nbytes)
{
    assert(nbytes <= sizeof m->bytes - m->nbytes);
    memcpy(m->bytes + m->nbytes, bytes, nbytes);
    m->nbytes += nbytes;
}

static void put_varint(message *m, uint64_t value)
{
    do {
        const unsigned char byte = (unsigned char)((value & 0x7f) | (value > 0x7f ? 0x80 : 0));
        put_bytes(m, &byte, 1);
        value >>= 7;
    } while (value > 0);
}

static void put_nested(message *m, unsigned field, const void *bytes, size_t nbytes)
{
    put_varint(m, field);
    put_varint(m, nbytes);
    put_bytes(m, bytes, nbytes);
}

/* Follows the bytes from `start` on with their CRC-32C, masked as TFRecords have it. */
static void put_checksum(message *m, size_t start)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = start; i < m->nbytes; i++) {
        crc ^= m->bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78U : 0);
    }
    crc = ~crc;
    const uint32_t masked = ((crc >> 15) | (crc << 17)) + 0xa282ead8U;
    put_bytes(m, &masked, sizeof masked);
}

static cz_status write_event(cz_file *file, uint64_t step, unsigned field, const message *content,
                             cz_error *err)
{
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    const double seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    message event = {0};
    put_varint(&event, EVENT_WALL_TIME);
    put_bytes(&event, &seconds, sizeof seconds);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, step);
    put_nested(&event, field, content->bytes, content->nbytes);

    const uint64_t length = event.nbytes;
    message record = {0};
    put_bytes(&record, &length, sizeof length);
    put_checksum(&record, 0);
    const size_t start = record.nbytes;
    put_bytes(&record, event.bytes, event.nbytes);
    put_checksum(&record, start);
    return cz_file_write(file, cz_file_nbytes(file), record.bytes, record.nbytes, err);
}

cz_status cz_board_open(const char *dir, uint64_t first_step, cz_file **out, cz_error *err)
{
    static const char version[] = "brain.Event:2";
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    char *path = NULL;
    *out = NULL;
    CZ_TRY(cz_make_folders(cz_system_fs(), dir, err));
    /* TensorBoard reads the files in the order of their names. */
    CZ_TRY(cz_format(&path, err, "%s/events.out.tfevents.%" PRIu64 ".%09ld.czero", dir,
                     (uint64_t)now.tv_sec, now.tv_nsec));
    const cz_status status = cz_file_create(cz_system_fs(), path, out, err);
    free(path);
    CZ_TRY(status);

    message header = {0};
    put_bytes(&header, version, strlen(version));
    CZ_TRY(write_event(*out, 0, EVENT_FILE_VERSION, &header, err));
    message start = {0};
    put_varint(&start, SESSION_STATUS);
    put_varint(&start, SESSION_START);
    return write_event(*out, first_step, EVENT_SESSION_LOG, &start, err);
}

static cz_status write_scalar(cz_file *file, uint64_t step, const char *section,
                              const cJSON *number, cz_error *err)
{
    const char *name = number->string;
    if (cz_starts_with(name, section) && name[strlen(section)] == '_')
        name += strlen(section) + 1;
    char tag[MAX_TAG_NBYTES];
    snprintf(tag, sizeof tag, "%s/%s", section, name);
    const float scalar = (float)number->valuedouble;

    message value = {0};
    put_nested(&value, VALUE_TAG, tag, strlen(tag));
    put_varint(&value, VALUE_SIMPLE);
    put_bytes(&value, &scalar, sizeof scalar);
    message summary = {0};
    put_nested(&summary, SUMMARY_VALUE, value.bytes, value.nbytes);
    return write_event(file, step, EVENT_SUMMARY, &summary, err);
}

cz_status cz_board_add(cz_file *file, const char *section, const char *line, cz_error *err)
{
    if (!file)
        return CZ_OK;
    cJSON *json = NULL;
    CZ_TRY(cz_json_parse(line, strlen(line), "a line of the log", 1, &json, err));
    const cJSON *step_member = cz_json_get(json, "step");
    size_t step = 0;
    cz_json_size(step_member, &step);
    cz_status status = CZ_OK;
    for (const cJSON *member = json->child; member && status == CZ_OK; member = member->next) {
        if (cJSON_IsNumber(member) && member != step_member)
            status = write_scalar(file, step, section, member, err);
    }
    cJSON_Delete(json);
    return status;
}

cz_status cz_board_close(cz_file *file, cz_error *err)
{
    const cz_status status = file ? cz_file_commit(file, false, err) : CZ_OK;
    cz_file_close(file);
    return status;
}
