/* Sizes, counts and other numbers as text, without allocating. */
#ifndef CZ_CORE_QUANTITIES_H
#define CZ_CORE_QUANTITIES_H

#include <stdint.h>

/* A short text that is returned by value. Use its `.text` within the same expression. */
typedef struct cz_label {
    char text[32];
} cz_label;

cz_label cz_bytes_text(double nbytes);  /* "812 B", "1.5 MiB" */
cz_label cz_count_text(uint64_t count); /* "81,912,576" */
/* The shortest decimal that reads back as the same double, with a point in any locale. */
cz_label cz_double_text(double value);

#endif
