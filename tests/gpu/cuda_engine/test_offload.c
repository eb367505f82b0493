/* Offload beside a GPU: what overlaps, and that no location of the state changes a bit. */
#include <time.h>

#include "core/system.h"
#include "tests/gpu/cuda_engine/rig.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/lazy_disk.h"

#define TRAINABLE_NUMEL ((RIG_N_TENSORS - 1) * RIG_NUMEL)

static const struct location {
    cz_offload_device optimizer;
    cz_offload_device param;
    double ratio;
} locations[] = {
    {CZ_OFFLOAD_CPU, CZ_OFFLOAD_NONE, 1},   {CZ_OFFLOAD_CPU, CZ_OFFLOAD_CPU, 1},
    {CZ_OFFLOAD_NVME, CZ_OFFLOAD_NONE, 1},  {CZ_OFFLOAD_NVME, CZ_OFFLOAD_NVME, 1},
    {CZ_OFFLOAD_CPU, CZ_OFFLOAD_NVME, 0.5}, {CZ_OFFLOAD_NVME, CZ_OFFLOAD_CPU, 0.5},
};

static cz_settings settings_at(size_t index)
{
    cz_settings settings = rig_settings(locations[index].optimizer, locations[index].param);
    settings.offload_ratio = locations[index].ratio;
    return settings;
}

typedef cz_status script(rig *r, uint64_t *hash, cz_error *err);

static uint64_t hash_of(script *run, const cz_settings *settings)
{
    rig r;
    uint64_t hash = 0;
    assert_ok(rig_open(&r, NULL, settings, &err));
    assert_ok(run(&r, &hash, &err));
    rig_close(&r);
    return hash;
}

/* In every location, the script must see what it sees without offload. */
static void assert_same_everywhere(script *run, cz_dtype dtype, bool has_8bit_state)
{
    uint64_t expected = 0;
    for (size_t i = 0; i <= CZ_LENGTH(locations); i++) {
        cz_settings settings =
            i == 0 ? rig_settings(CZ_OFFLOAD_NONE, CZ_OFFLOAD_NONE) : settings_at(i - 1);
        settings.weight_dtype = settings.accumulation_dtype = dtype;
        settings.has_8bit_state = has_8bit_state;
        setenv("CZ_SIM_SEED", scratch_format("%zu", i), true);
        const uint64_t hash = hash_of(run, &settings);
        if (i > 0 && hash != expected)
            test_fail("location %zu differs in %s", i - 1, cz_dtype_name(dtype));
        expected = hash;
    }
}

static cz_status mix_seen(rig *r, size_t unit, uint64_t *hash, cz_error *err)
{
    uint64_t seen = 0;
    CZ_TRY(rig_hash_seen(r, unit, &seen, err));
    *hash = cz_mix(*hash, seen);
    return CZ_OK;
}

static cz_status step(rig *r, uint64_t *hash, cz_error *err)
{
    cz_step_result result = CZ_STEP_RESULT_INIT;
    CZ_TRY(cz_engine_step(r->engine, &result, err));
    EXPECT(result.outcome == CZ_STEP_APPLIED && result.clip_factor < 1);
    *hash = cz_hash_bytes(*hash, &result.grad_norm, sizeof result.grad_norm);
    return CZ_OK;
}

static cz_status mix_state(rig *r, uint64_t *hash, cz_error *err)
{
    uint64_t state = 0;
    CZ_TRY(rig_hash_state(r, &state, err));
    *hash = cz_mix(*hash, state);
    return CZ_OK;
}

static cz_status train(rig *r, uint64_t *hash, cz_error *err)
{
    CZ_TRY(rig_pass(r, err));
    CZ_TRY(step(r, hash, err));
    CZ_TRY(rig_pass(r, err));
    CZ_TRY(rig_pass(r, err));
    CZ_TRY(step(r, hash, err));
    for (size_t unit = 0; unit < RIG_N_UNITS; unit++)
        CZ_TRY(mix_seen(r, unit, hash, err));
    return mix_state(r, hash, err);
}

static void no_location_changes_a_bit(void **state)
{
    (void)state;
    assert_same_everywhere(train, CZ_BF16, false);
    assert_same_everywhere(train, CZ_FP16, true);
    assert_same_everywhere(train, CZ_FP32, true);
}

/* The calls that follow each come straight after a step. */

#define SLOWER 20 /* For an update that must still be under way when weights are changed. */

static cz_status give_other_gradients(rig *r, cz_error *err)
{
    CZ_TRY(rig_set_gradients(r, 2, 5, err));
    CZ_TRY(rig_backward(r, RIG_N_UNITS - 1, err));
    CZ_TRY(cz_streams_finish(&r->engine->streams, err));
    CZ_TRY(rig_backward(r, 1, err));
    CZ_TRY(cz_engine_discard(r->engine, &(size_t){2}, 1, true, err));
    r->watch.nap_nanoseconds *= SLOWER;
    return CZ_OK;
}

static cz_status discard_nothing(rig *r, cz_error *err)
{
    CZ_TRY(cz_engine_discard(r->engine, &(size_t){RIG_N_TENSORS - 2}, 1, false, err));
    return rig_pass(r, err);
}

static cz_status change_weights(rig *r, cz_error *err)
{
    const cz_device *device = r->gpu->device;
    const size_t unit = 1;
    const size_t tensor = 2 * unit + 1;
    CZ_TRY(cz_engine_acquire(r->engine, unit, err));
    void *weights = (void *)cz_engine_weight(r->engine, tensor);
    CZ_TRY(device->copy(device->context, weights, r->gradients.data, r->gradients.nbytes,
                        CZ_DEVICE_TO_DEVICE, device->stream, err));
    CZ_TRY(cz_engine_keep_weight(r->engine, tensor, err));
    CZ_TRY(cz_engine_release(r->engine, unit, err));
    r->watch.nap_nanoseconds /= SLOWER;
    return rig_pass(r, err);
}

static cz_status change_the_sum(rig *r, cz_error *err)
{
    cz_sum_part parts[RIG_N_TENSORS];
    CZ_TRY(rig_pass(r, err));
    CZ_TRY(cz_engine_open_sum(r->engine, parts, err));
    const cz_sum_part *part = &parts[RIG_N_TENSORS - 2];
    const cz_device *device = part->on_host ? cz_cpu_device() : r->gpu->device;
    return device->zero(device->context, part->data, RIG_NUMEL, device->stream, err);
}

/* With a ratio, other units then leave the GPU or come to it. */
static cz_status freeze_first_unit(rig *r, cz_error *err)
{
    CZ_TRY(cz_engine_freeze(r->engine, (cz_freeze_change[]){{"a", true}, {"b", true}}, 2, err));
    return rig_pass(r, err);
}

static cz_status unfreeze_all(rig *r, cz_error *err)
{
    const cz_freeze_change changes[] = {{"a", false}, {"b", false}, {"h", false}};
    CZ_TRY(cz_engine_freeze(r->engine, changes, CZ_LENGTH(changes), err));
    return rig_pass(r, err);
}

/* The step must not overwrite weights that queued work has yet to read. */
static cz_status look_again(rig *r, cz_error *err)
{
    CZ_TRY(rig_pass(r, err));
    CZ_TRY(cz_downloads_finish(r->engine, err));
    for (size_t unit = 0; unit < RIG_N_UNITS; unit++)
        CZ_TRY(rig_forward(r, unit, err));
    return CZ_OK;
}

static cz_status interrupt(rig *r, uint64_t *hash, cz_error *err)
{
    static cz_status (*const calls[])(rig *, cz_error *) = {
        rig_pass,        give_other_gradients, change_weights, change_the_sum,
        discard_nothing, freeze_first_unit,    unfreeze_all,   look_again,
    };
    for (size_t i = 0; i < CZ_LENGTH(calls); i++) {
        CZ_TRY(calls[i](r, err));
        CZ_TRY(step(r, hash, err));
    }
    CZ_TRY(cz_engine_end_pass(r->engine, err));
    for (size_t unit = 0; unit < RIG_N_UNITS; unit++)
        CZ_TRY(mix_seen(r, unit, hash, err));
    return mix_state(r, hash, err);
}

static void other_calls_wait_for_the_update(void **state)
{
    (void)state;
    assert_same_everywhere(interrupt, CZ_BF16, true);
}

/* The forward pass goes in another order than the units' numbers. */
static cz_status outrun_the_update(rig *r, uint64_t *hash, cz_error *err)
{
    static const size_t order[RIG_N_UNITS] = {3, 0, 2, 1};
    const size_t last = order[RIG_N_UNITS - 1];
    for (size_t i = 0; i < RIG_N_UNITS; i++)
        CZ_TRY(rig_forward(r, order[i], err));
    for (size_t i = RIG_N_UNITS; i-- > 0;)
        CZ_TRY(rig_backward(r, order[i], err));
    r->watch.held_gradients = r->engine->flats[cz_flat_index(last, false)].accumulated.buffer.data;
    CZ_TRY(step(r, hash, err));
    for (size_t i = 0; i < RIG_N_UNITS; i++) {
        if (order[i] == last)
            r->watch.held_gradients = NULL;
        CZ_TRY(rig_forward(r, order[i], err));
        CZ_TRY(mix_seen(r, order[i], hash, err));
    }
    return CZ_OK;
}

static void the_forward_pass_starts_before_the_last_unit_is_updated(void **state)
{
    (void)state;
    assert_same_everywhere(outrun_the_update, CZ_BF16, false);
}

static void gradients_land_and_their_norm_is_taken_before_the_step(void **state)
{
    (void)state;
    const cz_settings settings = rig_settings(CZ_OFFLOAD_CPU, CZ_OFFLOAD_NONE);
    rig r;
    assert_ok(rig_open(&r, NULL, &settings, &err));
    assert_ok(rig_pass(&r, &err));
    for (const double start = cz_seconds(); r.watch.n_squared < TRAINABLE_NUMEL;) {
        assert_true(cz_seconds() - start < 60);
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    assert_ok(cz_engine_step(r.engine, NULL, &err));
    assert_int_equal(r.watch.n_squared, TRAINABLE_NUMEL);
    assert_int_equal(r.watch.n_accumulated, 0);

    /* From its second step with three micro-batches on, the norm waits for the third. */
    for (size_t i = 0; i < 6; i++) {
        if (i == 3)
            r.watch.n_squared = 0;
        assert_ok(rig_pass(&r, &err));
        if (i % 3 == 2)
            assert_ok(cz_engine_step(r.engine, NULL, &err));
    }
    assert_int_equal(r.watch.n_squared, TRAINABLE_NUMEL);
    rig_close(&r);
}

static cz_status count_gpu_bytes(rig *r, uint64_t *nbytes, cz_error *err)
{
    (void)err;
    *nbytes = r->engine->plan.gpu_nbytes;
    return CZ_OK;
}

static void an_automatic_ratio_keeps_what_fits(void **state)
{
    (void)state;
    cz_settings settings = rig_settings(CZ_OFFLOAD_CPU, CZ_OFFLOAD_NONE);
    const size_t least_nbytes = hash_of(count_gpu_bytes, &settings);
    settings.offload_ratio = 0;
    const size_t most_nbytes = hash_of(count_gpu_bytes, &settings);
    const size_t tensor_nbytes = (most_nbytes - least_nbytes) / (RIG_N_TENSORS - 1);
    assert_int_equal(tensor_nbytes, cz_round_up(RIG_NUMEL, CZ_BLOCK_NUMEL) * 14);

    settings.has_auto_ratio = true;
    assert_int_equal(hash_of(count_gpu_bytes, &settings), most_nbytes);
    /* The first unit fits, the next two do not, and the last, with one tensor, does. */
    settings.max_gpu_nbytes = least_nbytes + 4 * tensor_nbytes - 1;
    assert_int_equal(hash_of(count_gpu_bytes, &settings), least_nbytes + 3 * tensor_nbytes);
    settings.max_gpu_nbytes = 1;
    assert_int_equal(hash_of(count_gpu_bytes, &settings), least_nbytes);
}

/* The last rank's disk breaks between two steps. */
static cz_status lose_a_disk(cz_comm *comm, void *context, cz_error *err)
{
    const size_t *disk = context;
    const cz_settings settings = rig_settings(CZ_OFFLOAD_NVME, CZ_OFFLOAD_NVME);
    rig r;
    cz_status status = rig_open(&r, comm, &settings, err);
    for (size_t i = 0; i < 3 && status == CZ_OK; i++) {
        if (i == 1 && cz_comm_rank(comm) + 1 == cz_comm_n_ranks(comm))
            lazy_disk_break(r.engine->memory.disks[*disk]);
        status = rig_pass(&r, err);
        if (status == CZ_OK)
            status = cz_engine_step(r.engine, NULL, err);
    }
    rig_close(&r);
    return status;
}

static void a_broken_disk_stops_all_ranks(void **state)
{
    (void)state;
    for (size_t n_ranks = 1; n_ranks <= cz_min(count_usable_gpus(), 2); n_ranks++) {
        for (size_t disk = 0; disk < CZ_N_DISKS; disk++)
            assert_fails(run_ranks((test_ranks){n_ranks, 0}, lose_a_disk, &disk, &err), CZ_ERR_IO,
                         "the lazy disk is broken");
    }
}

typedef struct ratio_run {
    cz_settings settings;
    uint64_t hash; /* Rank 0's. */
} ratio_run;

static cz_status add_inexact_gradients(cz_comm *comm, void *context, cz_error *err)
{
    ratio_run *run = context;
    rig r;
    cz_status status;
    CZ_TRY_CLEANUP(rig_open(&r, comm, &run->settings, err));
    for (size_t i = 0; i < 3; i++) {
        CZ_TRY_CLEANUP(rig_set_gradients(&r, cz_mix(i, cz_comm_rank(comm)), 1000, err));
        /* In the last pass, the other rank only serves. */
        if (i < 2 || cz_comm_rank(comm) == 0)
            CZ_TRY_CLEANUP(rig_pass(&r, err));
    }
    CZ_TRY_CLEANUP(cz_engine_step(r.engine, NULL, err));
    if (cz_comm_rank(comm) == 0)
        CZ_TRY_CLEANUP(rig_hash_state(&r, &run->hash, err));
    status = cz_engine_end_pass(r.engine, err);

cleanup:
    rig_close(&r);
    return status;
}

static void the_ratio_changes_no_rounding_of_a_sum(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * cz_min(count_usable_gpus(), 2); i++) {
        const test_ranks ranks = {1 + i / 2, 0};
        ratio_run all = {.settings = rig_settings(CZ_OFFLOAD_CPU, CZ_OFFLOAD_NONE)};
        all.settings.max_grad_norm = 0;
        all.settings.accumulation_dtype = i % 2 ? CZ_FP32 : CZ_BF16;
        ratio_run some = all;
        some.settings.offload_ratio = 0.25;
        assert_ok(run_ranks(ranks, add_inexact_gradients, &all, &err));
        assert_ok(run_ranks(ranks, add_inexact_gradients, &some, &err));
        assert_int_equal(some.hash, all.hash);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_location_changes_a_bit),
        cmocka_unit_test(other_calls_wait_for_the_update),
        cmocka_unit_test(the_forward_pass_starts_before_the_last_unit_is_updated),
        cmocka_unit_test(gradients_land_and_their_norm_is_taken_before_the_step),
        cmocka_unit_test(an_automatic_ratio_keeps_what_fits),
        cmocka_unit_test(a_broken_disk_stops_all_ranks),
        cmocka_unit_test(the_ratio_changes_no_rounding_of_a_sum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
