/* Damaged checkpoints give an error, never wrong numbers. tests/durability tries every byte. */
#include <stdio.h>
#include <string.h>

#include "ckpt/formats/native/manifest.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

#define N_RANKS 2

/* A hash of every value in the newest checkpoint of a folder. */
static cz_status hash_latest(const char *dir, uint64_t *hash, cz_error *err)
{
    cz_ckpt *ckpt = NULL;
    CZ_TRY(cz_ckpt_open(dir, NULL, &ckpt, err));
    cz_table *table = cz_ckpt_table(ckpt);
    cz_status status = CZ_OK;
    *hash = cz_ckpt_step(ckpt);
    for (size_t i = 0; i < cz_table_n_entries(table) && status == CZ_OK; i++) {
        char values[96 * sizeof(float)] = {0};
        status = cz_table_read(table, cz_table_entry(table, i), 0, 96, CZ_FP32, values, err);
        *hash = cz_hash_bytes(*hash, values, sizeof values);
    }
    cz_ckpt_close(ckpt);
    return status;
}

static cz_status save_twice(cz_comm *comm, void *dir, cz_error *err)
{
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){0}, comm, &engine, err));
    cz_status status = fixture_step_and_save(engine, dir, 0, err);
    if (status == CZ_OK)
        status = fixture_step_and_save(engine, dir, 0, err);
    cz_engine_destroy(engine);
    return status;
}

static const char *saved_run(void)
{
    const char *dir = scratch_folder();
    assert_ok(run_ranks((test_ranks){N_RANKS, 0}, save_twice, (void *)dir, &err));
    return dir;
}

static void assert_replacement_is_named(const char *dir, const char *source, size_t n_cut,
                                        const char *text)
{
    const char *path = scratch_format("%s/global_step2/state-00001.h5", dir);
    uint64_t hash;
    size_t nbytes = 0;
    const char *bytes = read_file(source, &nbytes);
    write_file(path, bytes, nbytes - n_cut);
    assert_fails(hash_latest(dir, &hash, &err), CZ_ERR_FORMAT, path, "reading a.", text);
}

static void a_wrong_shard_is_named(void **state)
{
    (void)state;
    const char *dir = saved_run();
    const char *own = scratch_format("%s/global_step2/state-00001.h5", dir);
    uint64_t hash;
    assert_replacement_is_named(dir, own, 1, "but was saved with");
    assert_replacement_is_named(dir, scratch_format("%s/global_step1/state-00001.h5", dir), 0,
                                "another step");
    assert_replacement_is_named(dir, scratch_format("%s/global_step2/state-00000.h5", dir), 0,
                                "holds rank 0 of 2");
    assert_replacement_is_named(dir, scratch_format("%s/global_step2/state-00001.h5", saved_run()),
                                0, "another run");
    assert_int_equal(remove(own), 0);
    assert_fails(hash_latest(dir, &hash, &err), CZ_ERR_FORMAT, own, "is missing");
}

/* Changes the manifest as another writer might, with a checksum that is right. */
static void assert_edit_is_refused(const char *old, const char *new, cz_status status,
                                   const char *text)
{
    const char *dir = saved_run();
    const char *path = scratch_format("%s/global_step2/manifest.json", dir);
    char *json = read_file(path, NULL);
    assert_contains(json, old);
    *strstr(json, "\n  \"crc32\"") = '\0';
    const char *place = strstr(json, old);
    json = scratch_format("%.*s%s%s\n  ", (int)(place - json), json, new, place + strlen(old));
    json = scratch_format("%s" CZ_MANIFEST_TRAILER, json, cz_crc32(0, json, strlen(json)));
    write_file(path, json, strlen(json));
    uint64_t hash;
    assert_fails(hash_latest(dir, &hash, &err), status, path, text);
}

static void a_manifest_that_makes_no_sense_is_refused(void **state)
{
    (void)state;
    assert_edit_is_refused("version\": 1", "version\": 2", CZ_ERR_UNSUPPORTED, "upgrade czero");
    assert_edit_is_refused("version\": 1", "version\": 0", CZ_ERR_FORMAT, "\"format_version\"");
    assert_edit_is_refused("\"czero\"", "\"other\"", CZ_ERR_FORMAT, "not the manifest of a czero");
    assert_edit_is_refused("\"ranks\": 2", "\"ranks\": 0", CZ_ERR_FORMAT, "\"ranks\"");
    assert_edit_is_refused("\"ranks\": 2", "\"ranks\": 3", CZ_ERR_FORMAT, "\"checksums\"");
    assert_edit_is_refused("\"a.b\": [96]", "\"a.b\": [97]", CZ_ERR_FORMAT, "\"a.b\"");
    assert_edit_is_refused("\"embedding\": [96]", "", CZ_ERR_FORMAT, "\"embedding\"");
    assert_edit_is_refused("\"share_numel\": 64", "\"share_numel\": 65", CZ_ERR_FORMAT, "share_");
    assert_edit_is_refused("\"head\": \"embedding\"", "\"head\": \"x\"", CZ_ERR_FORMAT, "\"head\"");
    assert_edit_is_refused("\"files\": {", "\"files\": {\"../x\": {}", CZ_ERR_FORMAT, "\"files\"");
}

static void latest_is_read_as_people_write_it(void **state)
{
    (void)state;
    const char *dir = saved_run();
    const char *latest = scratch_format("%s/latest", dir);
    cz_ckpt *ckpt = NULL;
    write_file(latest, "\xef\xbb\xbfglobal_step1 \r\n", 18);
    assert_ok(cz_ckpt_open(dir, NULL, &ckpt, &err));
    assert_int_equal(cz_ckpt_step(ckpt), 1);
    cz_ckpt_close(ckpt);

    write_file(latest, "../1/global_step1", 17);
    assert_fails(cz_ckpt_open(dir, NULL, &ckpt, &err), CZ_ERR_FORMAT, latest, "cannot be a tag");
    write_file(latest, "gone", 4);
    assert_fails(cz_ckpt_open(dir, NULL, &ckpt, &err), CZ_ERR_FORMAT, "has no tag \"gone\"");
    assert_fails(cz_ckpt_open(dir, "gone", &ckpt, &err), CZ_ERR_NOT_FOUND, "has no tag");
    assert_fails(cz_ckpt_open(scratch_folder(), NULL, &ckpt, &err), CZ_ERR_NOT_FOUND, "holds no");
}

static cz_status resume(cz_comm *comm, void *dir, cz_error *err)
{
    cz_engine *engine = NULL;
    const cz_status status = fixture_create((fixture){.resume_dir = dir}, comm, &engine, err);
    cz_engine_destroy(engine);
    return status;
}

/* In place, so that every link to the file has it. */
static void flip_bit(const char *dir, const char *name, size_t offset)
{
    const char *path = scratch_format("%s/global_step2/%s", dir, name);
    size_t nbytes = 0;
    char *bytes = read_file(path, &nbytes);
    bytes[offset] ^= 1;
    write_file(path, bytes, nbytes);
}

static void the_last_good_tag_is_named(void **state)
{
    (void)state;
    const char *dir = saved_run();
    const char *advice = scratch_format("the last good tag is %s/global_step1", dir);
    cz_ckpt *ckpt = NULL;
    cz_manifest manifest = {0};
    assert_ok(
        cz_manifest_read(cz_system_fs(), scratch_format("%s/global_step2", dir), &manifest, &err));
    const size_t in_state = manifest.layouts[CZ_SHARD_STATE].data_offsets[CZ_ROLE_EXP_AVG];
    const size_t in_frozen = manifest.layouts[CZ_SHARD_FROZEN].data_offsets[CZ_ROLE_WEIGHT];
    cz_manifest_clear(&manifest);

    flip_bit(dir, "manifest.json", 0);
    assert_fails(cz_ckpt_open(dir, NULL, &ckpt, &err), CZ_ERR_FORMAT, "manifest.json", advice);
    flip_bit(dir, "manifest.json", 0);

    flip_bit(dir, "state-00001.h5", in_state);
    assert_fails(run_ranks((test_ranks){N_RANKS, 0}, resume, (void *)dir, &err), CZ_ERR_FORMAT,
                 "state-00001.h5", advice);
    flip_bit(dir, "state-00001.h5", in_state);

    /* The earlier tag shares this file, so it is no better. */
    cz_error failure;
    flip_bit(dir, "frozen-00000.h5", in_frozen);
    assert_int_equal(resume(NULL, (void *)dir, &failure), CZ_ERR_FORMAT);
    assert_null(strstr(failure.message, "last good"));
    flip_bit(dir, "frozen-00000.h5", in_frozen);

    assert_int_equal(remove(scratch_format("%s/global_step2/manifest.json", dir)), 0);
    assert_fails(cz_ckpt_open(dir, NULL, &ckpt, &err), CZ_ERR_FORMAT, "no manifest.json", advice);
}

static void another_model_is_not_resumed(void **state)
{
    (void)state;
    cz_engine *engine = NULL;
    assert_fails(
        fixture_create((fixture){.numel = 95, .resume_dir = saved_run()}, NULL, &engine, &err),
        CZ_ERR_FORMAT, "\"embedding\"", "[96]", "[95]");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_shard_is_named),
        cmocka_unit_test(a_manifest_that_makes_no_sense_is_refused),
        cmocka_unit_test(latest_is_read_as_people_write_it),
        cmocka_unit_test(the_last_good_tag_is_named),
        cmocka_unit_test(another_model_is_not_resumed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
