/* Tensors of several chunks, and of enough of a checkpoint's blocks for threads to share. */
#include <math.h>
#include <omp.h>

#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

#define NUMEL ((size_t)1100003)

static const char *const names[FIXTURE_N_TENSORS] = {"embedding", "a.w", "a.b", "b.w"};

static const char *config_with(const char *format, const char *device)
{
    return scratch_format(
        "{\"bf16\": {\"enabled\": true}, \"czero\": {\"optimizer_state\": \"%s\"}, "
        "\"zero_optimization\": {\"stage\": 2, \"offload_optimizer\": "
        "{\"device\": \"%s\", \"nvme_path\": \"%s\"}}}",
        format, device, scratch_folder());
}

static void check_start(cz_engine *engine, double tolerance)
{
    cz_table *table = NULL;
    assert_ok(cz_engine_open_table(engine, &table, &err));
    for (size_t tensor = 0; tensor < FIXTURE_N_TENSORS; tensor++) {
        const float *values = read_weight(table, names[tensor], NULL);
        size_t n_wrong = 0;
        for (size_t i = 0; i < NUMEL; i++)
            n_wrong += !(fabsf(values[i] - pattern_value(tensor, i, CZ_FP32)) <= tolerance);
        assert_int_equal(n_wrong, 0);
    }
    cz_table_close(table);
}

/* Of each array of the last flat parameter that trains. */
static uint64_t hash_state(const cz_engine *engine)
{
    const cz_flat_state *flat = &engine->flats[engine->plan.places[FIXTURE_N_TENSORS - 1].flat];
    char *bytes = scratch_alloc(NUMEL, sizeof(float));
    uint64_t hash = 0;
    for (size_t i = 0; i <= CZ_N_STATE_ARRAYS; i++) {
        const cz_shard_buffer *array = i < CZ_N_STATE_ARRAYS ? &flat->state[i] : &flat->weights;
        if (!cz_shard_buffer_exists(array))
            continue;
        assert_ok(cz_shard_buffer_download(array, (cz_range){0, NUMEL}, bytes, &err));
        hash = cz_hash_bytes(hash, bytes, cz_shard_buffer_nbytes(array, NUMEL));
    }
    return hash;
}

/* Returns the folder of its checkpoint. */
static const char *start_and_resume(fixture f, double tolerance)
{
    const char *dir = scratch_folder();
    cz_engine *engine = NULL;
    omp_set_num_threads(2);
    assert_ok(fixture_create(f, NULL, &engine, &err));
    check_start(engine, tolerance);
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    const uint64_t saved = hash_state(engine);
    cz_engine_destroy(engine);

    f.resume_dir = dir;
    omp_set_num_threads(3);
    assert_ok(fixture_create(f, NULL, &engine, &err));
    assert_int_equal(hash_state(engine), saved);
    cz_engine_destroy(engine);
    return dir;
}

static void state_in_8_bits_loads_in_place_and_through_staging(void **state)
{
    (void)state;
    /* Below 1, bf16 and 8 more bits are 2^-16 apart. */
    start_and_resume((fixture){.config = config_with("8bit", "none"), .numel = NUMEL}, 0x1p-16);
    start_and_resume((fixture){.config = config_with("8bit", "nvme"), .numel = NUMEL}, 0x1p-16);
}

static void fp32_state_loads_exactly_and_threads_find_damage(void **state)
{
    (void)state;
    fixture f = {.config = config_with("fp32", "none"), .numel = NUMEL};
    f.resume_dir = start_and_resume(f, 0);

    const char *path = scratch_format("%s/global_step1/state-00000.h5", f.resume_dir);
    size_t nbytes = 0;
    char *bytes = (char *)read_file(path, &nbytes);
    bytes[5 * CZ_MIB / 2] ^= 1;
    write_file(path, bytes, nbytes);
    cz_engine *engine = NULL;
    assert_fails(fixture_create(f, NULL, &engine, &err), CZ_ERR_FORMAT, path, "MiB 2 of");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(state_in_8_bits_loads_in_place_and_through_staging),
        cmocka_unit_test(fp32_state_loads_exactly_and_threads_find_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
