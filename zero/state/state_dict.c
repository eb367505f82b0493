#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"
#include "zero/offload/sweep.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

/* An entry's key is its tensor. */
static cz_status request_chunks(cz_engine *engine, const cz_entry *entry, size_t begin,
                                size_t numel, void *dst)
{
    const cz_place *place = &engine->plan.places[entry->key];
    CZ_TRY(cz_check_world_group(engine, &engine->failure.error));
    CZ_TRY(cz_sweep_finish(engine, &engine->failure.error));
    for (size_t done = 0; done < numel; done += CZ_CHUNK_NUMEL) {
        const size_t position = place->range.begin + begin + done;
        const cz_request request = {
            .kind = CZ_REQUEST_READ,
            .role = entry->role,
            .index = place->flat,
            .range = {position, position + cz_min(CZ_CHUNK_NUMEL, numel - done)},
        };
        CZ_TRY(cz_negotiate(engine, &request, cz_element(dst, entry->dtype, done)));
    }
    return CZ_OK;
}

static cz_status read_entry(void *engine, const cz_entry *entry, size_t begin, size_t numel,
                            void *dst, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, request_chunks(engine, entry, begin, numel, dst), err);
}

static cz_status add_tensor(const cz_engine *engine, size_t index, cz_table *table, cz_error *err)
{
    const cz_tensor *tensor = &engine->params->tensors[index];
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = cz_tensor_name(tensor);
    entry.kind = tensor->frozen ? CZ_KIND_FROZEN : CZ_KIND_TRAINABLE;
    entry.dtype = cz_exact_dtype(engine, tensor->frozen);
    entry.shape = tensor->shape;
    entry.key = index;
    entry.n_updates = engine->tensors[index].n_updates;
    for (entry.role = 0; entry.role < (tensor->frozen ? 1 : CZ_N_ROLES); entry.role++)
        CZ_TRY(cz_table_add(table, &entry, err));

    entry.role = CZ_ROLE_WEIGHT;
    entry.tied_to = cz_tensor_name(tensor);
    for (size_t i = 1; i < tensor->names.count; i++) {
        entry.name = tensor->names.names[i];
        CZ_TRY(cz_table_add(table, &entry, err));
    }
    return CZ_OK;
}

cz_status cz_engine_open_table(cz_engine *engine, cz_table **out, cz_error *err)
{
    const cz_source source = {sizeof source, "the engine", engine, read_entry, NULL};
    cz_status status = cz_table_create(&source, out, err);
    for (size_t i = 0; i < engine->params->n_tensors && status == CZ_OK; i++)
        status = add_tensor(engine, i, *out, err);
    if (status != CZ_OK) {
        cz_table_close(*out);
        *out = NULL;
    }
    return status;
}
