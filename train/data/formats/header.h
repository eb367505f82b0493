/* Finds a table's separator and its header, from its first records. */
#ifndef CZ_TRAIN_DATA_FORMATS_HEADER_H
#define CZ_TRAIN_DATA_FORMATS_HEADER_H

#include "train/data/formats/records.h"

typedef struct cz_csv_layout {
    char separator;
    char rival;           /* Another separator that fits as well, or 0. */
    size_t header_offset; /* In the stream. What comes before it is a title. */
    size_t n_cells;       /* The header's. */
    size_t n_usual;       /* Of them, names such as "text" and "label". */
    bool has_names;       /* None is a number or a sentence. */
    double fit;           /* The fraction of the next records that are as wide. */
} cz_csv_layout;

/* Takes nothing from the stream. `separators` are those to try, the likeliest first. */
cz_status cz_find_csv_layout(cz_text_stream *stream, const char *separators, cz_csv_layout *out,
                             cz_error *err);

#endif
