/* The input is a config, and then any number of keys and values to fill in, each after a NUL. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "zero/config/settings.h"

static void require_same_updates(const cz_settings *a, const cz_settings *b)
{
    static const uint64_t counts[] = {0, 1, 2, 3, 7, 50, 1000, 4001, 1ULL << 40};
    for (size_t i = 0; i < 2 * CZ_LENGTH(counts); i++) {
        const cz_update_numbers x = cz_settings_hyperparams(a, i % 2, counts[i / 2]);
        const cz_update_numbers y = cz_settings_hyperparams(b, i % 2, counts[i / 2]);
        fuzz_require(isfinite(x.learning_rate) && x.learning_rate >= 0);
        fuzz_require(x.beta1 >= 0 && x.beta1 < 1);
        fuzz_require(x.learning_rate == y.learning_rate && x.weight_decay == y.weight_decay);
        fuzz_require(x.beta1 == y.beta1 && x.beta2 == y.beta2 && x.eps == y.eps);
    }
}

static void require_round_trip(const cz_settings *settings)
{
    char *json = NULL;
    char *json_again = NULL;
    cz_config *config = NULL;
    cz_settings again;
    fuzz_require(cz_settings_to_json(settings, &json, NULL) == CZ_OK);
    fuzz_require(cz_config_parse(json, &config, NULL) == CZ_OK);
    fuzz_require(cz_config_resolve(config, 3, &again, NULL) == CZ_OK);
    fuzz_require(cz_settings_to_json(&again, &json_again, NULL) == CZ_OK);
    fuzz_require(strcmp(json, json_again) == 0);
    require_same_updates(settings, &again);
    cz_config_destroy(config);
    free(json_again);
    free(json);
}

static const char *after(const char *text)
{
    return text + strlen(text) + 1;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    char *text = calloc(nbytes + 2, 1);
    if (!text)
        abort();
    if (nbytes > 0)
        memcpy(text, data, nbytes);
    cz_error err;
    cz_config *config = NULL;
    if (cz_config_parse(text, &config, &err) == CZ_OK) {
        for (const char *key = after(text); key < text + nbytes; key = after(after(key)))
            (void)cz_config_fill(config, key, after(key), "a flag", &err);
        cz_settings settings;
        if (cz_config_resolve(config, 1 + nbytes % 2, &settings, &err) == CZ_OK)
            require_round_trip(&settings);
    } else {
        fuzz_require(!config && strstr(err.message, "the config"));
    }
    cz_config_destroy(config);
    free(text);
    return 0;
}
