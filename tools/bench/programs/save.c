/* Times how long a save stops training, beside one memcpy() of the rank's state in the same run.
 *
 * Usage: bench_save FOLDER [TRAINABLE_BLOCKS [FROZEN_BLOCKS]]
 * A block has 7 Mi parameters in bf16, about as one of GPT-2. The tags go into a new folder inside
 * FOLDER, which is removed at the end. It exits with 1 if a pause is past the limit. */
#include <czero/engine.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/dtype.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"
#include "core/text.h"

#define BLOCK_NUMEL (7 * CZ_MIB)
#define MAX_BLOCKS 10000
#define N_SAVES 5
#define N_COPIES 5
#define MAX_RATIO 1.5

typedef struct bench {
    size_t n_trainable;
    size_t n_frozen;
    char *dir;
    cz_config *config;
    cz_params *params;
    cz_table *weights;
    cz_engine *engine;
    size_t state_nbytes;
    void *copies[2];
} bench;

static cz_status read_weights(void *context, const cz_entry *entry, size_t begin, size_t numel,
                              void *dst, cz_error *err)
{
    (void)context, (void)entry, (void)begin, (void)err;
    memset(dst, 0x3c, numel * sizeof(uint16_t));
    return CZ_OK;
}

static cz_status add_block(bench *b, size_t index, cz_error *err)
{
    char name[32];
    snprintf(name, sizeof name, "block%zu", index);
    cz_param param = CZ_PARAM_INIT;
    cz_entry entry = CZ_ENTRY_INIT;
    param.name = entry.name = name;
    param.shape = entry.shape = (cz_shape){1, {BLOCK_NUMEL}};
    param.unit = index;
    param.frozen = index < b->n_frozen;
    entry.dtype = CZ_BF16;
    CZ_TRY(cz_params_add(b->params, &param, err));
    return cz_table_add(b->weights, &entry, err);
}

static cz_status set_up(bench *b, cz_error *err)
{
    const cz_source source = {sizeof source, "constants", NULL, read_weights, NULL};
    CZ_TRY(cz_config_parse("{\"bf16\": {\"enabled\": true}}", &b->config, err));
    CZ_TRY(cz_params_create(&b->params, err));
    CZ_TRY(cz_params_add_group(b->params, &(cz_group)CZ_GROUP_INIT, err));
    CZ_TRY(cz_table_create(&source, &b->weights, err));
    for (size_t i = 0; i < b->n_frozen + b->n_trainable; i++)
        CZ_TRY(add_block(b, i, err));

    b->state_nbytes = b->n_trainable * BLOCK_NUMEL * 3 * sizeof(float);
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    options.config = b->config;
    options.params = b->params;
    options.weights = b->weights;
    options.caller_nbytes = CZ_LENGTH(b->copies) * b->state_nbytes;
    options.reserve_snapshot = true;
    CZ_TRY(cz_engine_create(&options, &b->engine, err));
    for (size_t i = 0; i < CZ_LENGTH(b->copies); i++) {
        CZ_TRY(cz_pages_alloc(b->state_nbytes, &b->copies[i], err));
        memset(b->copies[i], 1, b->state_nbytes);
    }
    return CZ_OK;
}

/* The best of several, between huge pages that have been touched. */
static double time_memcpy(const bench *b)
{
    double best = 0;
    for (size_t i = 0; i < N_COPIES; i++) {
        const double start = cz_seconds();
        memcpy(b->copies[i % 2], b->copies[1 - i % 2], b->state_nbytes);
        const double seconds = cz_seconds() - start;
        best = i == 0 || seconds < best ? seconds : best;
    }
    return best;
}

/* Leaves the pause, as a multiple of a memcpy(), in `*ratio`. */
static cz_status time_save(const bench *b, const char *tag, bool background, double *ratio,
                           cz_error *err)
{
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = b->dir;
    options.tag = tag;
    options.keep = 1;
    options.background = background;
    const double copy_seconds = time_memcpy(b);
    const double start = cz_seconds();
    CZ_TRY(cz_engine_save(b->engine, &options, err));
    const double pause_seconds = cz_seconds() - start;

    cz_save_result result = CZ_SAVE_RESULT_INIT;
    CZ_TRY(cz_engine_poll_save(b->engine, true, &result, err));
    if (result.in_background != background)
        return cz_fail(err, CZ_ERR_MEMORY, "RAM has no room for the snapshot; use fewer blocks");
    *ratio = pause_seconds / copy_seconds;
    printf("%-12s %9.3f %9.3f %7.2f %9.2f\n", tag, copy_seconds, pause_seconds, *ratio,
           result.seconds);
    return CZ_OK;
}

static cz_status measure(bench *b, cz_error *err)
{
    CZ_TRY(cz_make_folders(cz_system_fs(), b->dir, err)); /* As a run does at its start. */
    CZ_TRY(set_up(b, err));
    printf("state %s, frozen weights %s, %zu threads; times in seconds\n",
           cz_bytes_text((double)b->state_nbytes).text,
           cz_bytes_text((double)(b->n_frozen * BLOCK_NUMEL * sizeof(uint16_t))).text,
           cz_thread_count());
    printf("%-12s %9s %9s %7s %9s\n", "save", "memcpy", "pause", "ratio", "in all");
    double worst = 0;
    double ratio = 0;
    for (int i = 1; i <= N_SAVES; i++) {
        char tag[32];
        snprintf(tag, sizeof tag, "background%d", i);
        CZ_TRY(time_save(b, tag, true, &ratio, err));
        worst = ratio > worst ? ratio : worst;
    }
    CZ_TRY(time_save(b, "direct", false, &ratio, err));
    if (worst > MAX_RATIO)
        return cz_fail(err, CZ_ERR_NUMERIC, "a pause was %.2f copies long, and the limit is %.1f",
                       worst, MAX_RATIO);
    return CZ_OK;
}

static bool read_count(const char *text, size_t *out)
{
    char *end = NULL;
    *out = strtoull(text, &end, 10);
    return end != text && *end == '\0' && *out <= MAX_BLOCKS;
}

int main(int argc, char **argv)
{
    bench b = {.n_trainable = 12, .n_frozen = 48};
    if (argc < 2 || argc > 4 || !argv[1][0] || (argc > 2 && !read_count(argv[2], &b.n_trainable)) ||
        (argc > 3 && !read_count(argv[3], &b.n_frozen))) {
        fprintf(stderr, "usage: bench_save FOLDER [TRAINABLE_BLOCKS [FROZEN_BLOCKS]]\n");
        return 2;
    }
    cz_error err;
    cz_status status = cz_format(&b.dir, &err, "%s/bench-%016" PRIx64, argv[1], cz_unique_id());
    if (status == CZ_OK)
        status = measure(&b, &err);
    if (status != CZ_OK)
        fprintf(stderr, "bench_save: %s\n", err.message);
    for (size_t i = 0; i < CZ_LENGTH(b.copies); i++)
        cz_pages_free(b.copies[i], b.state_nbytes);
    cz_engine_destroy(b.engine);
    cz_table_close(b.weights);
    cz_params_destroy(b.params);
    cz_config_destroy(b.config);
    if (b.dir)
        cz_remove_tree(cz_system_fs(), b.dir, NULL);
    free(b.dir);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
