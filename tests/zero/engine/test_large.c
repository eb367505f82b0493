/* Loads, gathers, saves and consolidates a frozen tensor of 2^31 + 5 elements, under mpirun. It
 * needs 9 GiB of memory and 13 GiB in $TMPDIR, so it is not in the suite:
 *
 *     cmake --build build --target large_test */
#include <czero/czero.h>
#include <czero/mpi.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/comm/comm.h"
#include "core/dtype.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

#define HUGE_NUMEL (((size_t)1 << 31) + 5)
#define CHUNK_NUMEL ((size_t)1 << 20)

/* "after" lies past the 2^31st position of the same flat parameter. */
static const struct {
    const char *name;
    size_t numel;
    bool frozen;
} tensors[] = {{"huge", HUGE_NUMEL, true}, {"after", 1000, true}, {"trains", 10, false}};

static cz_status declare(cz_params *params, cz_table *weights, cz_error *err)
{
    CZ_TRY(cz_params_add_group(params, &(cz_group)CZ_GROUP_INIT, err));
    for (size_t i = 0; i < CZ_LENGTH(tensors); i++) {
        cz_param param = CZ_PARAM_INIT;
        param.name = tensors[i].name;
        param.shape = (cz_shape){1, {tensors[i].numel}};
        param.frozen = tensors[i].frozen;
        CZ_TRY(cz_params_add(params, &param, err));
        CZ_TRY(pattern_add(weights, param.name, CZ_BF16, param.shape, i, err));
    }
    return CZ_OK;
}

/* Compares a whole tensor with the source: as `view` holds it, or else as `file` does. */
static cz_status check_tensor(cz_table *source, size_t index, const void *view, cz_table *file,
                              cz_error *err)
{
    static char expected[CHUNK_NUMEL * sizeof(float)];
    static char actual[CHUNK_NUMEL * sizeof(float)];
    const cz_entry *entry = cz_table_entry(source, index);
    for (size_t begin = 0; begin < tensors[index].numel; begin += CHUNK_NUMEL) {
        const size_t numel = cz_min(CHUNK_NUMEL, tensors[index].numel - begin);
        CZ_TRY(cz_table_read(source, entry, begin, numel, CZ_FP32, expected, err));
        if (view)
            cz_convert(actual, CZ_FP32, cz_element(view, CZ_BF16, begin), CZ_BF16, numel);
        else
            CZ_TRY(cz_table_read(file, cz_table_find(file, entry->name, CZ_ROLE_WEIGHT), begin,
                                 numel, CZ_FP32, actual, err));
        EXPECT(memcmp(actual, expected, numel * sizeof(float)) == 0);
    }
    return CZ_OK;
}

static cz_status check_gathered(cz_engine *engine, cz_table *source, cz_error *err)
{
    CZ_TRY(cz_engine_acquire(engine, 0, err));
    for (size_t i = 0; i < CZ_LENGTH(tensors); i++)
        CZ_TRY(check_tensor(source, i, cz_engine_weight(engine, i), NULL, err));
    return cz_engine_release(engine, 0, err);
}

static cz_status check_consolidated(const char *dir, cz_table *source, cz_error *err)
{
    const char *path = scratch_format("%s/model.safetensors", dir);
    cz_ckpt *ckpt = NULL;
    cz_table *file = NULL;
    cz_status status;

    CZ_TRY(cz_ckpt_open(dir, NULL, &ckpt, err));
    CZ_TRY_CLEANUP(cz_table_export(cz_ckpt_table(ckpt), path,
                                   &(cz_export_options)CZ_EXPORT_OPTIONS_INIT, err));
    CZ_TRY_CLEANUP(cz_table_open(path, &file, err));
    for (size_t i = 0; i < CZ_LENGTH(tensors); i++)
        CZ_TRY_CLEANUP(check_tensor(source, i, NULL, file, err));

cleanup:
    cz_table_close(file);
    cz_ckpt_close(ckpt);
    return status;
}

static cz_status run(cz_comm *comm, cz_error *err)
{
    const bool leads = cz_comm_rank(comm) == 0;
    char dir[PATH_MAX];
    cz_config *config = NULL;
    cz_params *params = NULL;
    cz_engine *engine = NULL;
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    cz_save_options save = CZ_SAVE_OPTIONS_INIT;
    cz_status status;

    snprintf(dir, sizeof dir, "%s", scratch_folder());
    CZ_TRY(cz_comm_broadcast(comm, dir, sizeof dir, 0, err));
    CZ_TRY_CLEANUP(cz_config_parse(
        "{\"bf16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": 3}}", &config, err));
    CZ_TRY_CLEANUP(cz_params_create(&params, err));
    CZ_TRY_CLEANUP(pattern_table(&options.weights, err));
    CZ_TRY_CLEANUP(declare(params, options.weights, err));
    options.config = config;
    options.params = params;
    options.comm = comm;
    CZ_TRY_CLEANUP(cz_engine_create(&options, &engine, err));

    status = leads ? check_gathered(engine, options.weights, err) : CZ_OK;
    save.dir = dir;
    CZ_TRY_CLEANUP(status == CZ_OK ? cz_engine_save(engine, &save, err)
                                   : cz_engine_abort(engine, status, err));
    status = leads ? check_consolidated(dir, options.weights, err) : CZ_OK;

cleanup:
    cz_engine_destroy(engine);
    cz_table_close(options.weights);
    cz_params_destroy(params);
    cz_config_destroy(config);
    return status;
}

int main(void)
{
    cz_comm *comm = NULL;
    cz_error err;
    cz_status status = cz_comm_create_world(&comm, &err);
    if (status == CZ_OK)
        status = run(comm, &err);
    if (status != CZ_OK)
        fprintf(stderr, "%s\n", err.message);
    else if (cz_comm_rank(comm) == 0)
        printf("all %zu elements came back from %zu ranks\n", HUGE_NUMEL, cz_comm_n_ranks(comm));
    cz_comm_destroy(comm);
    return status != CZ_OK;
}
