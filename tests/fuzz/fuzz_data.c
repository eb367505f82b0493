/* The input is a data file, read under each ending. The size of the pieces must not matter. */
#include <stdlib.h>
#include <string.h>

#include "core/encoding.h"
#include "core/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "train/data/formats/reader.h"

static void add_row(const cz_data_reader *reader, const cJSON *row, size_t line, cz_string *out)
{
    double number;
    fuzz_require(cJSON_IsObject(row));
    for (const cJSON *column = row->child; column; column = column->next)
        (void)cz_data_number(reader, column, &number);
    char *json = cJSON_PrintUnformatted(row);
    fuzz_require(json && cz_string_format(out, NULL, "%zu %s", line, json) == CZ_OK);
    cJSON_free(json);
}

static bool read_all(fuzz_input *input, const char *path, size_t piece_nbytes, cz_string *out)
{
    const cz_fs fs = fuzz_fs(input);
    cz_error err;
    cz_data_reader *reader;
    cz_status status = cz_data_open_on(&fs, piece_nbytes, path, NULL, &reader, &err);
    for (size_t length = SIZE_MAX; status == CZ_OK && length != out->length;) {
        cJSON *row = NULL;
        size_t line;
        length = out->length;
        status = cz_data_has_rows(reader) ? cz_data_read_row(reader, &row, &line, &err)
                                          : cz_data_read_text(reader, out, &err);
        if (row)
            add_row(reader, row, line, out);
        cJSON_Delete(row);
    }
    cz_data_close(reader);
    bool is_text = false;
    fuzz_require(cz_check_text(out->data, out->length, &is_text, NULL) == CZ_OK);
    fuzz_require(input->n_open == 0 && is_text);
    return fuzz_succeeded(status, &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    static const char *const paths[] = {FUZZ_PATH, FUZZ_PATH ".tsv", FUZZ_PATH ".json"};
    fuzz_input input = {.data = data, .nbytes = nbytes};
    for (size_t i = 0; i < CZ_LENGTH(paths); i++) {
        cz_string whole = {0};
        cz_string pieced = {0};
        const bool is_read = read_all(&input, paths[i], 8 * CZ_KIB, &whole);
        fuzz_require(read_all(&input, paths[i], 4 + nbytes % 13, &pieced) == is_read);
        fuzz_require(!is_read || whole.length == pieced.length);
        if (is_read && whole.data && pieced.data)
            fuzz_require(strcmp(whole.data, pieced.data) == 0);
        free(pieced.data);
        free(whole.data);
    }
    return 0;
}
