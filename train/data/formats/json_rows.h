/* The rows of a JSON array or of JSON Lines, parsed one at a time. */
#ifndef CZ_TRAIN_DATA_FORMATS_JSON_ROWS_H
#define CZ_TRAIN_DATA_FORMATS_JSON_ROWS_H

#include "core/json.h"
#include "train/data/formats/stream.h"

/* Where the stream is. It starts at 0. */
typedef enum cz_json_place {
    CZ_JSON_AT_START,
    CZ_JSON_AMONG_OBJECTS,
    CZ_JSON_IN_ARRAY,
    CZ_JSON_AFTER_ARRAY,
} cz_json_place;

/* As cz_data_read_row(). */
cz_status cz_json_read_row(cz_text_stream *stream, cz_json_place *place, cJSON **row, size_t *line,
                           cz_error *err);

/* Where the `text` that was read as `row` spells one of its members, a number or a boolean. */
const char *cz_json_find_scalar(const char *text, const cJSON *row, const cJSON *value,
                                size_t *nbytes);

#endif
