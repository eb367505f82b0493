#include "tests/train/data/formats/dump.h"

#define ZLIB_CONST
#include <zlib.h>

static cz_status dump_some(cz_data_reader *reader, bool with_lines, cz_string *out, cz_error *err)
{
    if (!cz_data_has_rows(reader))
        return cz_data_read_text(reader, out, err);
    cJSON *row;
    size_t line;
    CZ_TRY(cz_data_read_row(reader, &row, &line, err));
    if (!row)
        return CZ_OK;
    char *json = cJSON_PrintUnformatted(row);
    const cz_status status = with_lines ? cz_string_format(out, err, "%zu:%s\n", line, json)
                                        : cz_string_format(out, err, "%s\n", json);
    cJSON_free(json);
    cJSON_Delete(row);
    return status;
}

cz_status dump_file(const char *path, size_t piece_nbytes, const cz_log *log, bool with_lines,
                    cz_string *out, cz_error *err)
{
    cz_data_reader *reader;
    CZ_TRY(cz_string_append(out, "", 0, err));
    CZ_TRY(cz_data_open_on(cz_system_fs(), piece_nbytes, path, log, &reader, err));
    cz_status status = CZ_OK;
    for (size_t length = SIZE_MAX; status == CZ_OK && length != out->length;) {
        length = out->length;
        status = dump_some(reader, with_lines, out, err);
    }
    const double fraction = cz_data_fraction_read(reader);
    cz_data_close(reader);
    assert_true(status != CZ_OK || fraction == 1);
    return status;
}

void append_gzip_member(cz_string *file, const char *bytes, size_t nbytes)
{
    z_stream z = {0};
    assert_int_equal(deflateInit2(&z, 1, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY), Z_OK);
    z.avail_out = (uInt)deflateBound(&z, nbytes) + 64;
    Bytef *packed = malloc(z.avail_out);
    z.next_out = packed;
    z.next_in = (const Bytef *)bytes;
    z.avail_in = (uInt)nbytes;
    assert_int_equal(deflate(&z, Z_FINISH), Z_STREAM_END);
    assert_ok(cz_string_append(file, packed, z.total_out, &err));
    deflateEnd(&z);
    free(packed);
}
