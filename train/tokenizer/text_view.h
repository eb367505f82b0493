/* A stretch of text on its way through a tokenizer's components. */
#ifndef CZ_TRAIN_TOKENIZER_TEXT_VIEW_H
#define CZ_TRAIN_TOKENIZER_TEXT_VIEW_H

#include "core/error.h"

/* What lies before a view, which decides whether a component gives it a prefix. */
typedef enum cz_text_start {
    CZ_AT_START,    /* Nothing. */
    CZ_AFTER_BREAK, /* An added token, or a boundary that a pre-tokenizer made. */
    CZ_AFTER_CUT,   /* More of the same view, which was encoded apart and has had the prefix. */
} cz_text_start;

/* Valid UTF-8. */
typedef struct cz_text_view {
    const char *data;
    size_t nbytes;
    cz_text_start start;
} cz_text_view;

/* The bytes [begin, end). */
static inline cz_text_view cz_text_subview(cz_text_view view, size_t begin, size_t end)
{
    return (cz_text_view){view.data + begin, end - begin, begin == 0 ? view.start : CZ_AFTER_BREAK};
}

/* A visitor is never given an empty view. */
typedef cz_status cz_text_visitor(void *context, cz_text_view view, cz_error *err);

#endif
