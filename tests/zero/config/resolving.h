/* What the tests of configs share. Their configs use single quotes, which need no escapes in C. */
#ifndef CZ_TESTS_ZERO_CONFIG_RESOLVING_H
#define CZ_TESTS_ZERO_CONFIG_RESOLVING_H

#include "tests/support/support.h"
#include "zero/config/settings.h"

static inline cz_status resolve_text(const char *text, size_t n_ranks, cz_settings *out,
                                     cz_error *err)
{
    cz_config *config = NULL;
    CZ_TRY(cz_config_parse(text, &config, err));
    const cz_status status = cz_config_resolve(config, n_ranks, out, err);
    cz_config_destroy(config);
    return status;
}

static inline cz_status check_text(const char *text, cz_error *err)
{
    cz_settings settings;
    return resolve_text(text, 1, &settings, err);
}

static inline cz_settings settings_of(const char *text)
{
    cz_settings settings;
    assert_ok(resolve_text(text, 1, &settings, &err));
    return settings;
}

#endif
