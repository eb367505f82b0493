/* Times the engine alone, from gradients to new weights, for gradients.py and nvme.py.
 *
 * Usage: bench_gradients CONFIG N_TENSORS NUMEL N_STEPS [update]
 * Each tensor is a unit, and has NUMEL elements. A step acquires the units in turn, and then in
 * reverse, copying a gradient into each. Rank 0 prints the seconds of each step, or with
 * `update` those from its last gradient to the end of its update. */
#include <czero/czero.h>
#include <czero/mpi.h>
#include <stdio.h>
#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"

#define PIECE_NBYTES (256 * CZ_KIB)

typedef struct bench {
    size_t n_tensors;
    size_t numel;
    cz_comm *comm;
    cz_config *config;
    cz_params *params;
    cz_table *weights;
    cz_engine *engine;
    char *gradient;
    size_t gradient_nbytes;
} bench;

static float random_float(size_t index)
{
    return (float)(cz_unit_interval(cz_mix(0, index)) - 0.5);
}

static cz_status read_weights(void *context, const cz_entry *entry, size_t begin, size_t numel,
                              void *dst, cz_error *err)
{
    (void)context, (void)entry, (void)err;
    for (size_t i = 0; i < numel; i++)
        ((float *)dst)[i] = random_float(begin + i);
    return CZ_OK;
}

static cz_status declare(bench *b, cz_error *err)
{
    const cz_source source = {sizeof source, "random weights", .read = read_weights};
    CZ_TRY(cz_table_create(&source, &b->weights, err));
    CZ_TRY(cz_params_create(&b->params, err));
    CZ_TRY(cz_params_add_group(b->params, &(cz_group)CZ_GROUP_INIT, err));
    for (size_t i = 0; i < b->n_tensors; i++) {
        char name[32];
        snprintf(name, sizeof name, "%zu", i);
        const cz_param param = {sizeof param, name, {1, {b->numel}}, .unit = i};
        const cz_entry entry = {sizeof entry, name, .shape = param.shape};
        CZ_TRY(cz_params_add(b->params, &param, err));
        CZ_TRY(cz_table_add(b->weights, &entry, err));
    }
    return CZ_OK;
}

static cz_status set_up(bench *b, const char *config, cz_error *err)
{
    CZ_TRY(cz_comm_create_world(&b->comm, err));
    CZ_TRY(cz_config_parse(config, &b->config, err));
    CZ_TRY(declare(b, err));
    const cz_engine_options options = {sizeof options, b->config, b->params, b->comm,
                                       .weights = b->weights};
    CZ_TRY(cz_engine_create(&options, &b->engine, err));

    cz_engine_info info = CZ_ENGINE_INFO_INIT;
    cz_engine_get_info(b->engine, &info);
    b->gradient_nbytes = b->numel * cz_dtype_nbytes(info.dtype);
    CZ_TRY(CZ_NEW(b->gradient, b->gradient_nbytes, err));
    for (size_t i = 0; i < b->numel; i++)
        cz_convert(cz_element(b->gradient, info.dtype, i), info.dtype, &(float){random_float(i)},
                   CZ_FP32, 1);
    return CZ_OK;
}

static cz_status give_gradient(const bench *b, size_t tensor, cz_error *err)
{
    cz_gradient gradient;
    CZ_TRY(cz_engine_gradient(b->engine, tensor, &gradient, err));
#pragma omp parallel for if (b->gradient_nbytes > PIECE_NBYTES)
    for (size_t begin = 0; begin < b->gradient_nbytes; begin += PIECE_NBYTES)
        memcpy((char *)gradient.data + begin, b->gradient + begin,
               cz_min(PIECE_NBYTES, b->gradient_nbytes - begin));
    return CZ_OK;
}

static cz_status pass(const bench *b, cz_error *err)
{
    for (size_t unit = 0; unit < b->n_tensors; unit++) {
        CZ_TRY(cz_engine_acquire(b->engine, unit, err));
        CZ_TRY(cz_engine_release(b->engine, unit, err));
    }
    for (size_t unit = b->n_tensors; unit-- > 0;) {
        CZ_TRY(cz_engine_acquire(b->engine, unit, err));
        CZ_TRY(give_gradient(b, unit, err));
        CZ_TRY(cz_engine_release(b->engine, unit, err));
        CZ_TRY(cz_engine_reduce(b->engine, unit, err));
    }
    return CZ_OK;
}

static cz_status run(bench *b, int argc, char **argv, cz_error *err)
{
    const bool times_update = argc == 6 && strcmp(argv[5], "update") == 0;
    if (argc != 5 && !times_update)
        return cz_fail(err, CZ_ERR_ARGUMENT, "give CONFIG N_TENSORS NUMEL N_STEPS [update]");
    b->n_tensors = strtoul(argv[2], NULL, 10);
    b->numel = strtoul(argv[3], NULL, 10);
    CZ_TRY(set_up(b, argv[1], err));
    for (size_t n_left = strtoul(argv[4], NULL, 10); n_left > 0; n_left--) {
        double start = cz_seconds();
        CZ_TRY(pass(b, err));
        if (times_update)
            start = cz_seconds();
        CZ_TRY(cz_engine_step(b->engine, NULL, err));
        if (times_update)
            CZ_TRY(cz_engine_end_pass(b->engine, err)); /* It waits for an offloaded update. */
        if (cz_comm_rank(b->comm) == 0)
            printf("%.9f\n", cz_seconds() - start);
    }
    return CZ_OK;
}

int main(int argc, char **argv)
{
    bench b = {0};
    cz_error err;
    const cz_status status = run(&b, argc, argv, &err);
    if (status != CZ_OK)
        fprintf(stderr, "bench_gradients: %s\n", err.message);
    free(b.gradient);
    cz_engine_destroy(b.engine);
    cz_table_close(b.weights);
    cz_params_destroy(b.params);
    cz_config_destroy(b.config);
    cz_comm_destroy(b.comm);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
