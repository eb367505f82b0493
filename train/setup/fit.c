#include "train/setup/fit.h"

#include <stdlib.h>
#include <string.h>

#include "core/comm/comm.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/system.h"
#include "train/setup/advice.h"
#include "zero/engine/ram_check.h"

/* An nvme_path may have yet to be made, on the disk of the nearest folder above it. */
static cz_path nearest_folder(const cz_fs *fs, const char *dir)
{
    cz_path existing = cz_path_in(dir[0] == '/' ? "/." : ".", dir);
    while (!cz_is_folder(fs, existing.text) && strrchr(existing.text, '/'))
        *strrchr(existing.text, '/') = '\0';
    return existing;
}

static bool is_ram_disk(cz_offload_device device, const char *dir)
{
    return device == CZ_OFFLOAD_NVME && cz_lies_in_ram(nearest_folder(cz_system_fs(), dir).text);
}

static void find_ram_disks(cz_workload *workload)
{
    const cz_settings *settings = &workload->settings;
    workload->state_dir_is_ram =
        is_ram_disk(settings->offload_optimizer, settings->optimizer_nvme_path);
    workload->weights_dir_is_ram = is_ram_disk(settings->offload_param, settings->param_nvme_path);
}

static cz_status explain_ram_disk(const cz_workload *workload, const cz_footprint *footprint,
                                  cz_string *advice, cz_error *err)
{
    const cz_settings *settings = &workload->settings;
    const size_t nbytes = cz_ram_disk_nbytes(workload, footprint);
    if (nbytes == 0)
        return CZ_OK;
    return cz_string_format(
        advice, err, "the nvme_path %s lies in RAM, so its %s a rank count too; ",
        workload->state_dir_is_ram ? settings->optimizer_nvme_path : settings->param_nvme_path,
        cz_bytes_text((double)nbytes).text);
}

static cz_status judge(const cz_workload *workload, const cz_footprint *footprint,
                       const cz_ram_demand *demand, size_t gpu_nbytes, cz_error *err)
{
    const size_t free_nbytes = workload->on_gpu ? gpu_nbytes : SIZE_MAX;
    const bool fits_gpu = cz_fits_gpu(footprint, free_nbytes);
    if (fits_gpu && demand->nbytes <= demand->limit.free_nbytes)
        return CZ_OK;
    const cz_room room = {
        .gpu_nbytes = free_nbytes,
        .host_nbytes = demand->limit.free_nbytes / demand->n_ranks,
        .n_sharing = demand->n_ranks,
        .lacks_ram = fits_gpu,
    };
    cz_string advice = {0};
    cz_status status = fits_gpu ? explain_ram_disk(workload, footprint, &advice, err) : CZ_OK;
    if (status == CZ_OK)
        status = cz_advise(workload, room, &advice, err);
    if (status == CZ_OK && fits_gpu)
        status = cz_judge_ram(demand, advice.data, err);
    else if (status == CZ_OK)
        status =
            cz_fail(err, CZ_ERR_MEMORY,
                    "the run needs %s on the GPU, and %s in reserve for CUDA, but %s are free; %s",
                    cz_bytes_text((double)footprint->gpu_nbytes).text,
                    cz_bytes_text(CZ_GPU_RESERVE_NBYTES).text,
                    cz_bytes_text((double)gpu_nbytes).text, advice.data);
    free(advice.data);
    return status;
}

cz_status cz_check_fit(const cz_workload *workload, cz_comm *comm, size_t gpu_nbytes, cz_error *err)
{
    cz_footprint footprint = {0};
    cz_ram_demand demand;
    cz_workload placed = *workload;
    find_ram_disks(&placed);
    CZ_TRY(cz_comm_agree(comm, cz_footprint_of(&placed, &footprint, err), err));
    CZ_TRY(cz_weigh_ram(cz_system_fs(), cz_host_id(), comm, cz_ram_nbytes(&placed, &footprint),
                        &demand, err));
    return cz_comm_agree(comm, judge(&placed, &footprint, &demand, gpu_nbytes, err), err);
}

/* What a rank, or all on its machine, would write to the disk. */
typedef struct disk_claim {
    uint64_t host;
    size_t state_nbytes;
    size_t weight_nbytes;
} disk_claim;

static cz_status judge_disk(const cz_fs *fs, const char *key, const char *dir, size_t nbytes,
                            cz_error *err)
{
    if (nbytes == 0)
        return CZ_OK;
    const size_t free_nbytes = fs->free_nbytes(fs->context, nearest_folder(fs, dir).text);
    if (nbytes <= free_nbytes)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_IO,
                   "the run needs %s in %s, but %s are free there; make room, or give %s another "
                   "nvme_path",
                   cz_bytes_text((double)nbytes).text, dir, cz_bytes_text((double)free_nbytes).text,
                   key);
}

static cz_status judge_disks(const cz_fs *fs, const cz_settings *settings, const disk_claim *claims,
                             size_t n_ranks, cz_error *err)
{
    disk_claim sum = {.host = cz_host_id()};
    for (size_t rank = 0; rank < n_ranks; rank++) {
        sum.state_nbytes += claims[rank].host == sum.host ? claims[rank].state_nbytes : 0;
        sum.weight_nbytes += claims[rank].host == sum.host ? claims[rank].weight_nbytes : 0;
    }
    if (strcmp(settings->optimizer_nvme_path, settings->param_nvme_path) == 0)
        sum.state_nbytes += sum.weight_nbytes;
    CZ_TRY(
        judge_disk(fs, "offload_optimizer", settings->optimizer_nvme_path, sum.state_nbytes, err));
    return judge_disk(fs, "offload_param", settings->param_nvme_path, sum.weight_nbytes, err);
}

cz_status cz_check_disk_fit(const cz_fs *fs, const cz_workload *workload, cz_comm *comm,
                            cz_error *err)
{
    const size_t n_ranks = cz_comm_n_ranks(comm);
    cz_footprint footprint = {0};
    disk_claim *claims = NULL;
    cz_status status = cz_footprint_of(workload, &footprint, err);
    if (status == CZ_OK)
        status = CZ_NEW(claims, n_ranks, err);
    status = cz_comm_agree(comm, status, err);
    const size_t *parts = footprint.parts.disk;
    const disk_claim mine = {cz_host_id(), parts[CZ_FOR_STATE], parts[CZ_FOR_WEIGHTS]};
    if (status == CZ_OK)
        status = cz_comm_collect(comm, &mine, claims, sizeof mine, err);
    if (status == CZ_OK && claims)
        status =
            cz_comm_agree(comm, judge_disks(fs, &workload->settings, claims, n_ranks, err), err);
    free(claims);
    return status;
}

cz_status cz_snapshots_fit(cz_workload workload, cz_comm *comm, bool *fits, cz_error *err)
{
    cz_footprint footprint = {0};
    workload.snapshots = true;
    find_ram_disks(&workload);
    CZ_TRY(cz_comm_agree(comm, cz_footprint_of(&workload, &footprint, err), err));
    return cz_ram_holds(comm, cz_ram_nbytes(&workload, &footprint), fits, err);
}
