#include "core/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

#define N_LISTED 4
#define MAX_COMPARED_NBYTES 255

static cz_status append_formatted(cz_string *string, const char *format, va_list args,
                                  cz_error *err)
{
    va_list measured;
    va_copy(measured, args);
    const int length = vsnprintf(NULL, 0, format, measured);
    va_end(measured);
    if (length < 0)
        return cz_fail(err, CZ_ERR_MEMORY, "a text is longer than 2 GiB; shorten it");
    CZ_TRY(CZ_RESERVE(string->data, string->capacity, string->length + (size_t)length + 1, err));
    vsnprintf(string->data + string->length, (size_t)length + 1, format, args);
    string->length += (size_t)length;
    return CZ_OK;
}

cz_status cz_format(char **out, cz_error *err, const char *format, ...)
{
    cz_string string = {0};
    va_list args;
    va_start(args, format);
    const cz_status status = append_formatted(&string, format, args, err);
    va_end(args);
    *out = string.data;
    return status;
}

cz_status cz_string_format(cz_string *string, cz_error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const cz_status status = append_formatted(string, format, args, err);
    va_end(args);
    return status;
}

cz_status cz_string_append(cz_string *string, const void *bytes, size_t nbytes, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(string->data, string->capacity, string->length + nbytes + 1, err));
    if (nbytes > 0)
        memcpy(string->data + string->length, bytes, nbytes);
    string->length += nbytes;
    string->data[string->length] = '\0';
    return CZ_OK;
}

bool cz_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool cz_ends_with(const char *text, const char *suffix)
{
    const size_t length = strlen(text);
    const size_t suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

size_t cz_edit_distance(const char *a, const char *b)
{
    const size_t a_length = strnlen(a, MAX_COMPARED_NBYTES);
    const size_t b_length = strnlen(b, MAX_COMPARED_NBYTES);
    size_t row[MAX_COMPARED_NBYTES + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        size_t diagonal = row[0];
        row[0] = i;
        for (size_t j = 1; j <= b_length; j++) {
            const bool same = tolower((unsigned char)a[i - 1]) == tolower((unsigned char)b[j - 1]);
            const size_t replaced = diagonal + !same;
            diagonal = row[j];
            row[j] = cz_min(replaced, cz_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[b_length];
}

void cz_nearest_offer(cz_nearest *nearest, const char *candidate)
{
    const size_t distance = cz_edit_distance(nearest->word, candidate);
    const size_t plausible = cz_max(2, strnlen(nearest->word, MAX_COMPARED_NBYTES) / 2);
    if (distance <= plausible && (!nearest->best || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}

void cz_listing_add(cz_listing *listing, const char *name)
{
    const size_t length = strlen(listing->first);
    if (listing->count++ < N_LISTED)
        snprintf(listing->first + length, sizeof listing->first - length, "%s\"%.200s\"",
                 length > 0 ? ", " : "", name);
}

cz_listed cz_listing_text(const cz_listing *listing)
{
    cz_listed listed;
    if (listing->count <= N_LISTED)
        snprintf(listed.text, sizeof listed.text, "%s", listing->first);
    else
        snprintf(listed.text, sizeof listed.text, "%s and %zu more", listing->first,
                 listing->count - N_LISTED);
    return listed;
}
