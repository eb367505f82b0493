#include "train/data/holdout.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"

/* Returns where the text is after `*n_lines` line ends, or its end, and counts those down. */
static size_t pass_lines(const cz_string *text, size_t offset, size_t *n_lines)
{
    for (; *n_lines > 0 && offset < text->length; --*n_lines) {
        const char *end = memchr(text->data + offset, '\n', text->length - offset);
        if (!end)
            return text->length;
        offset = (size_t)(end - text->data) + 1;
    }
    return offset;
}

static cz_status count_lines(cz_data_reader *reader, size_t *count, cz_error *err)
{
    cz_string piece = {0};
    size_t n_left = SIZE_MAX;
    bool is_within_line = false;
    cz_status status;
    while ((status = cz_data_read_text(reader, &piece, err)) == CZ_OK && piece.length > 0) {
        pass_lines(&piece, 0, &n_left);
        is_within_line = piece.data[piece.length - 1] != '\n';
        piece.length = 0;
    }
    free(piece.data);
    *count = SIZE_MAX - n_left + is_within_line;
    return status;
}

static cz_status count_rows(cz_data_reader *reader, size_t limit, size_t *count, cz_error *err)
{
    for (*count = 0; *count < limit; ++*count) {
        cJSON *row;
        size_t line;
        CZ_TRY(cz_data_read_row(reader, &row, &line, err));
        if (!row)
            break;
        cJSON_Delete(row);
    }
    return CZ_OK;
}

cz_status cz_holdout_find(const char *path, const cz_dataset_options *options, cz_holdout *out,
                          cz_error *err)
{
    *out = (cz_holdout){.n_to_take = SIZE_MAX};
    if (options->held_out_percent == 0)
        return CZ_OK;
    cz_data_reader *reader;
    size_t count = 0;
    CZ_TRY(cz_data_open(cz_file_to_read(path, options), NULL, &reader, err));
    const bool has_rows = cz_data_has_rows(reader);
    const cz_status status =
        has_rows ? count_rows(reader, SIZE_MAX, &count, err) : count_lines(reader, &count, err);
    cz_data_close(reader);
    CZ_TRY(status);

    /* A half goes to the even side, as in the `datasets` library's train[:5%]. */
    const size_t n_held = (size_t)nearbyint(options->held_out_percent * (double)count / 100);
    const char *unit = has_rows ? "rows" : "lines";
    if (n_held == 0 || n_held >= count)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s: --validation_split_percentage %g holds out %zu of its %zu %s; leave "
                       "some for each side, or give --validation_file",
                       path, options->held_out_percent, n_held, count, unit);
    const bool trains = options->use == CZ_DATA_TO_TRAIN;
    *out = trains ? (cz_holdout){n_held, SIZE_MAX} : (cz_holdout){0, n_held};
    cz_log_message(options->log, CZ_LOG_INFO, "%s: %s the first %s of its %s %s", path,
                   trains ? "training leaves out" : "evaluation takes", cz_count_text(n_held).text,
                   cz_count_text(count).text, unit);
    return CZ_OK;
}

bool cz_holdout_takes_row(cz_holdout *side)
{
    const bool takes = side->n_to_skip == 0;
    if (takes)
        side->n_to_take--;
    else
        side->n_to_skip--;
    return takes;
}

cz_status cz_holdout_read_row(cz_holdout *side, cz_data_reader *reader, cJSON **row, size_t *line,
                              cz_error *err)
{
    size_t n_skipped;
    *row = NULL;
    CZ_TRY(count_rows(reader, side->n_to_skip, &n_skipped, err));
    side->n_to_skip = 0;
    if (side->n_to_take == 0)
        return CZ_OK;
    side->n_to_take--;
    return cz_data_read_row(reader, row, line, err);
}

cz_status cz_holdout_read_text(cz_holdout *side, cz_data_reader *reader, cz_string *text,
                               cz_error *err)
{
    const size_t start = text->length;
    while (text->length == start && side->n_to_take > 0) {
        CZ_TRY(cz_data_read_text(reader, text, err));
        if (text->length == start)
            break;
        const size_t begin = pass_lines(text, start, &side->n_to_skip);
        const size_t end = pass_lines(text, begin, &side->n_to_take);
        memmove(text->data + start, text->data + begin, end - begin);
        text->length = start + (end - begin);
        text->data[text->length] = '\0';
    }
    return CZ_OK;
}
