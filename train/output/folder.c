#include "train/output/folder.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "core/comm/comm.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/system.h"

/* A network file system may take a moment to show a new file. */
#define PROBE_SECONDS 3
#define RETRY_NANOSECONDS 50000000
#define MAX_HOSTS_NAMED 8

typedef struct sighting {
    cz_host_name host;
    bool sees_probe;
} sighting;

static cz_status check_path(const char *dir, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    cz_path_info info;
    if (strlen(dir) + 2 * NAME_MAX > PATH_MAX)
        return cz_fail(err, CZ_ERR_CONFIG, "--output_dir is too long a path; choose a shorter one");
    if (fs->stat(fs->context, dir, &info) == 0 && info.type != CZ_PATH_FOLDER)
        return cz_fail(err, CZ_ERR_CONFIG, "--output_dir %s is not a folder; choose another", dir);
    return CZ_OK;
}

/* The length of the longest start of `dir` that is a folder. */
static size_t existing_length(const char *dir)
{
    char prefix[PATH_MAX];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "%s", dir);
    while (length > 0 && !cz_is_folder(cz_system_fs(), prefix)) {
        const char *slash = strrchr(prefix, '/');
        length = slash ? (size_t)(slash - prefix) : 0;
        prefix[length] = '\0';
    }
    return length;
}

static cz_status lock_folder(cz_run *run, cz_error *err)
{
    const char *dir = run->options->output_dir;
    CZ_TRY(cz_lock_folder(cz_system_fs(), dir, &run->lock, err));
    if (run->lock.is_unsupported)
        cz_log_message(run->log, CZ_LOG_WARNING,
                       "the file system of %s has no locks; see to it that no other run writes "
                       "there",
                       dir);
    run->output.dir = dir;
    return cz_output_recover(&run->output, err);
}

static cz_status enter_folder(cz_run *run, cz_error *err)
{
    const char *dir = run->options->output_dir;
    CZ_TRY(check_path(dir, err));
    run->n_made_chars = strlen(dir) - existing_length(dir);
    return run->rank == 0 ? lock_folder(run, err) : CZ_OK;
}

static bool find_probe(const char *dir, const char *path)
{
    const cz_fs *fs = cz_system_fs();
    const double start = cz_seconds();
    while (!cz_is_file(fs, path)) {
        if (cz_seconds() - start > PROBE_SECONDS)
            return false;
        /* NFS remembers that a folder was missing, until an attempt to make it tells it better. */
        cz_make_folders(fs, dir, NULL);
        nanosleep(&(struct timespec){.tv_nsec = RETRY_NANOSECONDS}, NULL);
    }
    return true;
}

static bool is_first_blind_of_host(const sighting *all, size_t rank)
{
    for (size_t other = 0; other < rank && !all[rank].sees_probe; other++) {
        if (!all[other].sees_probe && strcmp(all[other].host.text, all[rank].host.text) == 0)
            return false;
    }
    return !all[rank].sees_probe;
}

static cz_status judge_sightings(const cz_run *run, const sighting *all, cz_error *err)
{
    cz_string hosts = {0};
    size_t n_hosts = 0;
    cz_status status = CZ_OK;
    for (size_t rank = 0; rank < run->n_ranks && status == CZ_OK; rank++) {
        if (is_first_blind_of_host(all, rank) && n_hosts++ < MAX_HOSTS_NAMED)
            status = cz_string_format(&hosts, err, "%s%s (rank %zu)", n_hosts > 1 ? ", " : "",
                                      all[rank].host.text, rank);
    }
    if (status == CZ_OK && n_hosts > MAX_HOSTS_NAMED)
        status = cz_string_format(&hosts, err, " and %zu more", n_hosts - MAX_HOSTS_NAMED);
    if (status == CZ_OK && n_hosts > 0)
        status = cz_fail(err, CZ_ERR_CONFIG,
                         "%s (rank 0) does not share --output_dir %s with %s; choose a folder "
                         "that all hosts have under the same path",
                         all[0].host.text, run->options->output_dir, hosts.data);
    free(hosts.data);
    return status;
}

/* Collective. Rank 0 makes a file, and all look for it. */
static cz_status check_sharing(cz_run *run, cz_error *err)
{
    const char *dir = run->options->output_dir;
    cz_comm *comm = run->comm;
    cz_file *probe = NULL;
    sighting *all = NULL;
    uint64_t id = cz_unique_id();
    char path[PATH_MAX];
    cz_status status;

    CZ_TRY(cz_comm_broadcast(comm, &id, sizeof id, 0, err));
    snprintf(path, sizeof path, "%s/.probe-%016" PRIx64, dir, id);
    status = CZ_NEW(all, run->n_ranks, err);
    if (status == CZ_OK && run->rank == 0)
        status = cz_file_create(cz_system_fs(), path, &probe, err);
    if (status == CZ_OK && probe)
        status = cz_file_park_draft(probe, err);
    CZ_TRY_CLEANUP(cz_comm_agree(comm, status, err));

    const sighting mine = {cz_this_host(), find_probe(dir, path)};
    CZ_TRY_CLEANUP(cz_comm_collect(comm, &mine, all, sizeof mine, err));
    status = cz_comm_agree(comm, all ? judge_sightings(run, all, err) : CZ_OK, err);
    /* In a folder that it shares, what to remove is up to rank 0. */
    if (run->rank != 0 && mine.sees_probe)
        run->n_made_chars = 0;

cleanup:
    cz_file_close(probe);
    free(all);
    return status;
}

cz_status cz_run_take_folder(cz_run *run, cz_error *err)
{
    CZ_TRY(cz_comm_agree(run->comm, enter_folder(run, err), err));
    return run->n_ranks > 1 && run->options->do_train ? check_sharing(run, err) : CZ_OK;
}

void cz_run_draw_picture(cz_run *run)
{
    const cz_train_options *options = run->options;
    const cz_picture_caption caption = {
        .model = options->config_name ? options->config_name : options->model_name_or_path,
        .data = options->train_file ? cz_base_name(options->train_file) : "",
        .total_steps = run->resolved.total_steps,
    };
    cz_error fault;
    if (cz_output_picture(&run->output, &caption, &fault) != CZ_OK)
        cz_log_message(run->log, CZ_LOG_WARNING, CZ_PICTURE_NAME " was not drawn: %s",
                       fault.message);
}

void cz_run_leave_folder(cz_run *run)
{
    const cz_fs *fs = cz_system_fs();
    if (run->output.dir)
        cz_output_recover(&run->output, NULL);
    cz_lock_release(&run->lock);
    if (run->n_made_chars == 0)
        return;
    char path[PATH_MAX];
    size_t length = (size_t)snprintf(path, sizeof path, "%s", run->options->output_dir);
    const size_t kept_length = length - run->n_made_chars;
    while (length > kept_length) {
        if (cz_is_folder(fs, path) && fs->remove(fs->context, path) != 0)
            return;
        const char *slash = strrchr(path, '/');
        length = slash ? (size_t)(slash - path) : 0;
        path[length] = '\0';
    }
}
