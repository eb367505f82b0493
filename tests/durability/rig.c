#include "tests/durability/rig.h"

#include <stdio.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "core/files.h"
#include "core/folders.h"
#include "tests/support/tables.h"

#define NUMEL 80 /* Both ranks get a shard of each flat parameter. */
#define MAX_STEP 5
#define SPILL_DIR "/spill"

const story stories[N_STORIES] = {
    {"the first save", 0, NULL, 0},
    {"a save that links frozen files", 1, NULL, 0},
    {"a tag saved again", 1, "again", 0},
    {"a save that prunes", 1, NULL, 1},
};

atomic_size_t n_background_saves;
static uint64_t true_hashes[MAX_STEP + 1];

disk *rig_disk(void)
{
    disk_port port;
    disk_connect(&port, disk_create());
    assert_ok(cz_make_folders(&port.fs, SPILL_DIR, &err));
    return port.disk;
}

cz_status rig_engine(const cz_fs *fs, cz_comm *comm, bool resumes, cz_engine **out, cz_error *err)
{
    const fixture f = {
        .numel = NUMEL, .resume_dir = resumes ? RUN_DIR : NULL, .spill_dir = SPILL_DIR, .fs = fs};
    return fixture_create(f, comm, out, err);
}

cz_status rig_step(cz_engine *engine, cz_error *err)
{
    CZ_TRY(
        fixture_pass(engine, (float)(engine->step.n_steps + 1) / (float)engine->plan.n_ranks, err));
    return cz_engine_step(engine, NULL, err);
}

cz_status rig_save(cz_engine *engine, const story *s, bool background, cz_error *err)
{
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = RUN_DIR;
    options.tag = s->tag;
    options.keep = s->keep;
    options.user_state = "row 7";
    options.attachments = &(cz_attachment){"config.json", "{\"n\": 1}", 8};
    options.n_attachments = 1;
    options.background = background;

    cz_status status = pattern_table(&options.buffers, err);
    if (status == CZ_OK)
        status = pattern_add(options.buffers, "mean", CZ_FP16, (cz_shape){1, {NUMEL}},
                             engine->step.n_steps, err);
    status = cz_comm_agree(engine->comm, status, err);
    if (status == CZ_OK)
        status = cz_engine_save(engine, &options, err);
    cz_table_close(options.buffers);
    CZ_TRY(status);
    cz_save_result result = CZ_SAVE_RESULT_INIT;
    CZ_TRY(cz_engine_poll_save(engine, true, &result, err));
    EXPECT(!background || result.state == CZ_SAVE_COMMITTED);
    n_background_saves += result.in_background;
    return CZ_OK;
}

/* A sum over entries, so that it depends neither on their order nor on the ranks that saved. */
static cz_status hash_ckpt(cz_ckpt *ckpt, uint64_t *hash, cz_error *err)
{
    const char *state = cz_ckpt_user_state(ckpt);
    *hash = cz_hash_bytes(cz_mix(ckpt->run.n_updates, ckpt->run.n_skipped), state, strlen(state));
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        const cz_entry *entry = cz_table_entry(ckpt->table, i);
        float values[NUMEL];
        CZ_TRY(cz_table_read(ckpt->table, entry, 0, NUMEL, CZ_FP32, values, err));
        const uint64_t key = cz_mix(cz_mix(entry->role, entry->kind), entry->n_updates);
        *hash += cz_hash_bytes(cz_hash_bytes(key, entry->name, strlen(entry->name)), values,
                               sizeof values);
    }
    cz_attachment file;
    CZ_TRY(cz_ckpt_attachment(ckpt, "config.json", &file, err));
    *hash = cz_hash_bytes(*hash, file.data, file.nbytes);
    return CZ_OK;
}

static cz_status read_tag(const cz_fs *fs, const char *dir, uint64_t *step, uint64_t *hash,
                          cz_error *err)
{
    cz_ckpt *ckpt = NULL;
    cz_audit audit = {0};
    cz_status status;

    CZ_TRY(cz_ckpt_open_on(fs, dir, NULL, &ckpt, err));
    *step = cz_ckpt_step(ckpt);
    CZ_TRY_CLEANUP(hash_ckpt(ckpt, hash, err));
    CZ_TRY_CLEANUP(cz_table_verify(ckpt->table, &audit, err));
    if (audit.faults.count > 0)
        status = cz_fail(err, CZ_ERR_NUMERIC, "reads missed this: %s", audit.faults.names[0]);

cleanup:
    cz_names_clear(&audit.faults);
    cz_ckpt_close(ckpt);
    return status;
}

int rig_set_up(void **state)
{
    (void)state;
    disk_port port;
    cz_engine *engine = NULL;
    disk_connect(&port, rig_disk());
    assert_ok(rig_engine(&port.fs, NULL, false, &engine, &err));
    for (uint64_t step = 1, saved = 0; step <= MAX_STEP; step++) {
        assert_ok(rig_step(engine, &err));
        assert_ok(rig_save(engine, &stories[0], false, &err));
        assert_ok(read_tag(&port.fs, RUN_DIR, &saved, &true_hashes[step], &err));
        assert_int_equal(saved, step);
        assert_int_not_equal(true_hashes[step], true_hashes[step - 1]);
    }
    cz_engine_destroy(engine);
    disk_destroy(port.disk);
    return 0;
}

cz_status check_tag(const cz_fs *fs, const char *dir, uint64_t *step, cz_error *err)
{
    uint64_t hash = 0;
    CZ_TRY(read_tag(fs, dir, step, &hash, err));
    EXPECT(*step > 0 && *step <= MAX_STEP && hash == true_hashes[*step]);
    return CZ_OK;
}

cz_status check_run(const cz_fs *fs, uint64_t *step, cz_error *err)
{
    listing names = list_run(fs);
    size_t n_visible = 0;
    char *rest = names.text;
    for (const char *name; (name = strtok_r(rest, " ", &rest)); n_visible += name[0] != '.') {
        char path[sizeof names.text + sizeof RUN_DIR];
        snprintf(path, sizeof path, RUN_DIR "/%s", name);
        if (name[0] != '.' && strcmp(name, "latest") != 0)
            CZ_TRY(check_tag(fs, path, step, err));
    }
    *step = 0;
    const cz_status status = check_tag(fs, RUN_DIR, step, err);
    return status == CZ_ERR_NOT_FOUND && n_visible == 0 ? CZ_OK : status;
}

listing list_run(const cz_fs *fs)
{
    cz_names names = {0};
    listing result = {""};
    cz_list_folder(fs, RUN_DIR, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        const size_t length = strlen(result.text);
        snprintf(result.text + length, sizeof result.text - length, " %s", names.names[i]);
    }
    cz_names_clear(&names);
    return result;
}

listing read_latest(const cz_fs *fs)
{
    cz_string text;
    listing result = {""};
    if (cz_read_bytes(fs, RUN_DIR "/latest", sizeof result.text, &text, NULL) == CZ_OK)
        snprintf(result.text, sizeof result.text, "%s", text.data);
    free(text.data);
    return result;
}
