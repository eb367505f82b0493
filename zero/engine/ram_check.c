#include "zero/engine/ram_check.h"

#include "core/memory.h"
#include "core/system.h"
#include "core/text.h"
#include "zero/engine/engine.h"

/* What a rank tells the others. */
typedef struct claim {
    uint64_t host;
    size_t nbytes;
    size_t n_limits;
    uint64_t limits[CZ_MAX_RAM_LIMITS];
} claim;

static bool is_under(const claim *rank, uint64_t host, uint64_t limit)
{
    bool found = false;
    for (size_t i = 0; i < rank->n_limits; i++)
        found |= rank->limits[i] == limit;
    return found && rank->host == host;
}

static double strain(const cz_ram_demand *demand)
{
    return (double)demand->nbytes / (double)cz_max(demand->limit.free_nbytes, 1);
}

static cz_ram_demand find_tightest(const cz_ram *ram, uint64_t host, const claim *claims,
                                   size_t n_ranks)
{
    cz_ram_demand tightest = {.limit.free_nbytes = SIZE_MAX, .n_ranks = 1};
    for (size_t i = 0; i < ram->n_limits; i++) {
        cz_ram_demand demand = {.limit = ram->limits[i]};
        for (size_t rank = 0; rank < n_ranks; rank++) {
            if (!is_under(&claims[rank], host, demand.limit.id))
                continue;
            demand.n_ranks++;
            demand.nbytes += cz_min(claims[rank].nbytes, SIZE_MAX - demand.nbytes);
        }
        if (strain(&demand) > strain(&tightest))
            tightest = demand;
    }
    return tightest;
}

cz_status cz_weigh_ram(const cz_fs *fs, uint64_t host, cz_comm *comm, size_t nbytes,
                       cz_ram_demand *out, cz_error *err)
{
    const size_t n_ranks = cz_comm_n_ranks(comm);
    claim *claims = NULL;
    cz_ram ram;
    /* No rank goes on to allocate before all have read. */
    cz_status status = cz_ram_read(fs, &ram, err);
    if (status == CZ_OK)
        status = CZ_NEW(claims, n_ranks, err);
    status = cz_comm_agree(comm, status, err);

    claim mine = {.host = host, .nbytes = nbytes, .n_limits = ram.n_limits};
    for (size_t i = 0; i < ram.n_limits; i++)
        mine.limits[i] = ram.limits[i].id;
    if (status == CZ_OK)
        status = cz_comm_collect(comm, &mine, claims, sizeof mine, err);
    *out = find_tightest(&ram, host, claims, claims ? n_ranks : 0);
    free(claims);
    return status;
}

cz_status cz_judge_ram(const cz_ram_demand *demand, const char *remedy, cz_error *err)
{
    if (demand->nbytes <= demand->limit.free_nbytes)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_MEMORY,
                   "the run needs %s more of RAM for %zu rank%s, but %s are free %s; %s. To try "
                   "anyway, as with swap, set " CZ_FREE_RAM_VARIABLE "=unlimited",
                   cz_bytes_text((double)demand->nbytes).text, demand->n_ranks,
                   demand->n_ranks == 1 ? "" : "s",
                   cz_bytes_text((double)demand->limit.free_nbytes).text, demand->limit.name,
                   remedy);
}

cz_status cz_ram_holds(cz_comm *comm, size_t nbytes, bool *fits, cz_error *err)
{
    cz_ram_demand demand;
    CZ_TRY(cz_weigh_ram(cz_system_fs(), cz_host_id(), comm, nbytes, &demand, err));
    bool is_short = demand.nbytes > demand.limit.free_nbytes;
    CZ_TRY(cz_comm_any(comm, &is_short, 1, err));
    *fits = !is_short;
    return CZ_OK;
}

static const char *remedy_for(const cz_engine *engine)
{
    if (engine->gpu)
        return "offload less, freeze more, or use more machines";
    if (engine->plan.n_ranks > 1 && !engine->plan.shards_weights)
        return "use a higher ZeRO stage, freeze more, or use more machines";
    return "freeze more, or use more machines";
}

cz_status cz_check_ram(const cz_engine *engine, size_t more_nbytes, cz_error *err)
{
    cz_ram_demand demand;
    CZ_TRY(cz_weigh_ram(cz_system_fs(), cz_host_id(), engine->comm, more_nbytes, &demand, err));
    return cz_comm_agree(engine->comm, cz_judge_ram(&demand, remedy_for(engine), err), err);
}
