/* What a file's columns hold, judged by a sample of its rows. */
#ifndef CZ_TRAIN_DATA_SURVEY_H
#define CZ_TRAIN_DATA_SURVEY_H

#include "train/data/formats/reader.h"

#define CZ_SURVEYED_ROWS 1000

bool cz_is_blank(const char *text);

/* Whether it is NULL, null, blank, or a list or an object with nothing in it. */
bool cz_is_empty_value(const cJSON *value);

/* Whether it is not empty, and no string that spells an empty list or null, as a table may. */
bool cz_has_items(const cJSON *value);

/* Whether it is a string that is not blank, a number, or a sign for a missing one such as N/A. */
bool cz_holds_text(const cz_data_reader *reader, const cJSON *value);

/* Makes a row with the first row's columns, each with its most informative value in the first
 * rows: a text or a list before a number, and that before nothing. `*out` is NULL if there is no
 * row. The caller deletes it, also after a failure. */
cz_status cz_survey_rows(const char *path, cJSON **out, cz_error *err);

#endif
