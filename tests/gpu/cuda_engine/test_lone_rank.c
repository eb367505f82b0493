/* One rank gathers alone while the other's GPU may be held up by a collective of the caller's. */
#include "tests/gpu/cuda_engine/rig.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "zero/engine/engine.h"

static cz_status refuse_to_gather(void *context, const cz_gathering *gathering, cz_stream *stream,
                                  cz_error *err)
{
    (void)context, (void)gathering, (void)stream;
    return cz_fail(err, CZ_ERR_COMM, "an all-gather was launched");
}

static cz_status hash_weights(rig *r, uint64_t *hash, cz_error *err)
{
    for (size_t unit = 0; unit < RIG_N_UNITS; unit++) {
        uint64_t seen = 0;
        CZ_TRY(rig_forward(r, unit, err));
        CZ_TRY(rig_hash_seen(r, unit, &seen, err));
        *hash = cz_mix(*hash, seen);
    }
    return CZ_OK;
}

static cz_status gather_together_and_then_alone(rig *r, cz_error *err)
{
    cz_engine *engine = r->engine;
    uint64_t together = 0;
    CZ_TRY(hash_weights(r, &together, err));
    CZ_TRY(cz_engine_end_pass(engine, err));
    CZ_TRY(cz_engine_set_phase(engine, CZ_PHASE_OUTSIDE, err));

    engine->collectives.all_gather = refuse_to_gather;
    if (engine->rank == 0) {
        uint64_t alone = 0;
        CZ_TRY(hash_weights(r, &alone, err));
        EXPECT(alone == together);
    } else {
        cz_engine_note_collectives(engine, 1);
    }
    return cz_engine_end_pass(engine, err);
}

static cz_status try_on_rank(cz_comm *comm, void *context, cz_error *err)
{
    rig r;
    cz_status status = rig_open(&r, comm, context, err);
    if (status == CZ_OK)
        status = gather_together_and_then_alone(&r, err);
    rig_close(&r);
    return status;
}

static void a_lone_rank_gets_its_weights_without_nccl(void **state)
{
    (void)state;
    if (count_usable_gpus() < 2)
        skip();
    const cz_offload_device places[] = {CZ_OFFLOAD_NONE, CZ_OFFLOAD_CPU, CZ_OFFLOAD_NVME};
    for (size_t i = 0; i < CZ_LENGTH(places); i++) {
        cz_settings settings = rig_settings(places[i], places[i]);
        assert_ok(run_ranks((test_ranks){2, 0}, try_on_rank, &settings, &err));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_lone_rank_gets_its_weights_without_nccl)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
