#include "core/device/gpu.h"

#include <assert.h>
#include <string.h>

#include "core/comm/comm.h"
#include "core/device/load_module.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"

#define OLDEST_CAPABILITY 75

/* Where a rank runs, and which GPU it has chosen. */
typedef struct claim {
    uint64_t host;
    uint64_t nccl_host;
    unsigned char uuid[16];
} claim;

static cz_status choose(cz_gpu *gpu, int index, size_t local_rank, cz_error *err)
{
    size_t count = 0;
    CZ_TRY(cz_load_module(&gpu->module, &count, err));
    gpu->index = index == CZ_ANY_GPU ? local_rank % count : (size_t)index;
    if (gpu->index >= count)
        return cz_fail(err, CZ_ERR_ARGUMENT, "there is no GPU %d; choose one from 0 to %zu", index,
                       count - 1);
    CZ_TRY(gpu->module->describe(gpu->index, &gpu->info, err));
    if (gpu->info.capability < OLDEST_CAPABILITY)
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "GPU %zu, %s, has compute capability %d.%d; czero needs Turing (7.5) or "
                       "newer",
                       gpu->index, gpu->info.name, gpu->info.capability / 10,
                       gpu->info.capability % 10);
    return CZ_OK;
}

/* NCCL refuses two ranks of one host on one GPU. NCCL_HOSTID, even an empty one, replaces what it
 * knows of the host. */
static uint64_t nccl_host_id(void)
{
    const char *name = getenv("NCCL_HOSTID");
    return name ? cz_hash_bytes(cz_host_id(), name, strlen(name)) : cz_host_id();
}

static cz_status check_unshared(const cz_gpu *gpu, const claim *claims, size_t rank, cz_error *err)
{
    for (size_t other = 0; other < rank; other++) {
        if (claims[other].nccl_host == claims[rank].nccl_host &&
            memcmp(claims[other].uuid, claims[rank].uuid, sizeof claims->uuid) == 0)
            return cz_fail(err, CZ_ERR_CONFIG,
                           "ranks %zu and %zu would share one GPU, %s; start no more ranks on a "
                           "machine than it has GPUs, or train on the CPU (--device cpu)",
                           other, rank, gpu->info.name);
    }
    return CZ_OK;
}

/* Nothing is queued on a GPU yet, so the ranks can still agree on its failure. */
static cz_status agree(cz_comm *comm, cz_status status, cz_error *err)
{
    return cz_comm_agree(
        comm, status == CZ_ERR_DEVICE || status == CZ_ERR_COMM ? CZ_ERR_UNSUPPORTED : status, err);
}

static bool spans_machines(const cz_gpu *gpu, const claim *claims, size_t rank)
{
    const claim *group = claims + rank - rank % gpu->n_ranks;
    size_t n_local = 0;
    for (size_t i = 0; i < gpu->n_ranks; i++)
        n_local += group[i].host == claims[rank].host;
    return n_local > 1 && n_local < gpu->n_ranks;
}

/* Collective. */
static cz_status connect_ranks(cz_gpu *gpu, cz_comm *comm, cz_error *err)
{
    const size_t dp_rank = cz_comm_rank(comm) % gpu->n_ranks;
    cz_rendezvous axes[CZ_N_AXES] = {
        [CZ_IN_STAGE] = {.rank = dp_rank, .n_ranks = gpu->n_ranks},
        [CZ_ACROSS_STAGES] = {.rank = cz_comm_stage(comm), .n_ranks = gpu->n_stages},
    };
    const size_t nbytes = sizeof axes->id;
    CZ_TRY(agree(comm, gpu->module->prepare(gpu->device, axes, err), err));
    CZ_TRY(cz_comm_broadcast(cz_comm_data_parallel(comm), axes[CZ_IN_STAGE].id, nbytes, 0, err));
    char *id = axes[CZ_ACROSS_STAGES].id;
    for (size_t stage = 1; stage < gpu->n_stages; stage++)
        CZ_TRY(cz_comm_move(comm, id, dp_rank, id, stage * gpu->n_ranks + dp_rank, nbytes, err));

    const cz_activity activity = cz_comm_set_activity(comm, CZ_ACTIVITY_WAITING);
    const cz_status status = gpu->module->connect(gpu->device, axes, &gpu->collectives, err);
    cz_comm_set_activity(comm, activity);
    CZ_TRY(cz_comm_agree(comm, status, err));
    cz_comm_watch_gpu(comm, gpu->module->probe, gpu->collectives.context);
    gpu->watching_comm = comm;
    return CZ_OK;
}

/* Collective. */
static cz_status open_together(cz_gpu *gpu, int index, cz_comm *comm, claim *claims, cz_error *err)
{
    const size_t rank = cz_comm_rank(comm);
    claim mine = {.host = cz_host_id(), .nccl_host = nccl_host_id()};
    size_t local_rank = 0;
    gpu->n_ranks = cz_comm_n_ranks(cz_comm_data_parallel(comm));
    gpu->n_stages = cz_comm_n_pipeline_stages(comm);
    CZ_TRY(cz_comm_collect(comm, &mine, claims, sizeof mine, err));
    for (size_t other = 0; other < rank; other++)
        local_rank += claims[other].host == mine.host;
    CZ_TRY(agree(comm, choose(gpu, index, local_rank, err), err));

    const cz_module *module = gpu->module;
    assert(module);
    memcpy(mine.uuid, gpu->info.uuid, sizeof mine.uuid);
    CZ_TRY(cz_comm_collect(comm, &mine, claims, sizeof mine, err));
    CZ_TRY(agree(comm, check_unshared(gpu, claims, rank, err), err));
    CZ_TRY(agree(comm, module->open(gpu->index, &gpu->device, err), err));
    gpu->spans_machines = spans_machines(gpu, claims, rank);
    return cz_comm_n_ranks(comm) > 1 ? connect_ranks(gpu, comm, err) : CZ_OK;
}

cz_status cz_gpu_open(cz_comm *comm, int index, cz_gpu **out, cz_error *err)
{
    *out = NULL;
    cz_comm *own_comm = NULL;
    if (!comm)
        CZ_TRY(cz_comm_create(&(cz_transport)CZ_TRANSPORT_INIT, &own_comm, err));
    comm = comm ? comm : own_comm;

    cz_gpu *gpu = NULL;
    claim *claims = NULL;
    cz_status status = CZ_NEW(gpu, 1, err);
    if (status == CZ_OK)
        status = CZ_NEW(claims, cz_comm_n_ranks(comm), err);
    status = cz_comm_agree(comm, status, err);
    if (status == CZ_OK && claims)
        status = open_together(gpu, index, comm, claims, err);
    if (status == CZ_OK)
        *out = gpu;
    else
        cz_gpu_close(gpu);
    free(claims);
    cz_comm_destroy(own_comm);
    return status;
}

void cz_gpu_close(cz_gpu *gpu)
{
    if (gpu && gpu->watching_comm)
        cz_comm_watch_gpu(gpu->watching_comm, NULL, NULL);
    if (gpu && gpu->device)
        gpu->module->close(gpu->device);
    free(gpu);
}

const char *cz_gpu_name(const cz_gpu *gpu)
{
    return gpu->info.name;
}

void *cz_gpu_stream(const cz_gpu *gpu)
{
    return gpu->device->stream;
}
