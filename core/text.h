/* Strings: building them, matching them, and listing names in a message. */
#ifndef CZ_CORE_TEXT_H
#define CZ_CORE_TEXT_H

#include "core/error.h"
#include "core/quantities.h"

/* Leaves a new string in `*out`, to be freed by the caller, or NULL on failure. */
cz_status cz_format(char **out, cz_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A string that grows. Start it zeroed and free `data`, which is NUL-terminated once not NULL. */
typedef struct cz_string {
    char *data;
    size_t length;
    size_t capacity;
} cz_string;

cz_status cz_string_append(cz_string *string, const void *bytes, size_t nbytes, cz_error *err);
cz_status cz_string_format(cz_string *string, cz_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

bool cz_starts_with(const char *text, const char *prefix);
bool cz_ends_with(const char *text, const char *suffix);

/* Finds the candidate nearest to a misspelt word. Start with `{.word = ...}`, offer each
 * candidate, and read `best`: NULL if none was close enough to be what was meant. */
typedef struct cz_nearest {
    const char *word;
    const char *best;
    size_t distance;
} cz_nearest;

void cz_nearest_offer(cz_nearest *nearest, const char *candidate);

/* The edits that turn one string into the other, ignoring case and bytes past the 255th. */
size_t cz_edit_distance(const char *a, const char *b);

/* Collects names for a message. Start it zeroed. */
typedef struct cz_listing {
    size_t count;
    char first[1024];
} cz_listing;

typedef struct cz_listed {
    char text[1024 + 32];
} cz_listed;

void cz_listing_add(cz_listing *listing, const char *name);
cz_listed cz_listing_text(const cz_listing *listing); /* `"a", "b", "c", "d" and 7 more` */

#endif
