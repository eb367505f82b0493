/* A log that keeps its warnings for a test to read. */
#ifndef CZ_TESTS_TRAIN_ARGS_HEARD_H
#define CZ_TESTS_TRAIN_ARGS_HEARD_H

#include "tests/support/support.h"
#include "train/log.h"

static inline void hear(void *context, cz_log_level level, const char *text)
{
    const char **heard = context;
    assert_int_equal(level, CZ_LOG_WARNING);
    *heard = scratch_format("%s%s\n", *heard, text);
}

/* Empties `*heard`, which then gets each warning as a line. */
static inline cz_log log_into(const char **heard)
{
    *heard = "";
    return (cz_log){.context = heard, .message = hear};
}

#endif
