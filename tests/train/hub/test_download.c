/* Downloads: resuming, checksums and locks. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "tests/train/hub/fixture.h"

/* Of the old commit's weights, by Python's hashlib. */
#define WEIGHTS_SHA256 "110b2698ae6910d41345c73c8abc46d70af6707555948519be7e1b605c1c58cc"
#define WEIGHTS_SHA1 "53d79625d283293c65b8d994456008fdc7149cd7"
#define WEIGHTS_GIT_SHA1 "c4e475af2e1c431603312d5f7149981d1ee319dd"

static void a_download_resumes_across_tries_and_runs(void **state)
{
    (void)state;
    hub.behaviour.n_cut_downloads = 7;
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_IO, "cannot download", "run again");
    assert_int_equal(hub.n_gets, 6);
    assert_false(exists(cached(WEIGHTS_BLOB)));
    assert_ok(fetch(WEIGHTS, &err));
    assert_contains(heard->text, "resuming");
    assert_int_equal(hub.last_range_start, MOCK_WEIGHTS_NBYTES / 3);
    assert_content(path, MOCK_OLD_COMMIT);
    assert_false(exists(cached(WEIGHTS_BLOB ".incomplete")));
}

static void a_stalled_download_starts_over_if_it_must(void **state)
{
    (void)state;
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
    hub.behaviour.n_cut_downloads = 1;
    hub.behaviour.stalls = true;
    hub.behaviour.ignores_ranges = true;
    assert_ok(fetch("config.json", &err));
    assert_int_equal(hub.n_gets, 2);
    assert_content(path, MOCK_OLD_COMMIT);
}

static void a_file_of_the_wrong_size_is_not_kept(void **state)
{
    (void)state;
    hub.behaviour.sends_too_much = true;
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_FORMAT, "more than the 1500000 bytes");
    assert_false(exists(cached(WEIGHTS_BLOB)));
    assert_false(exists(cached(WEIGHTS_BLOB ".incomplete")));
}

static void a_damaged_file_is_not_kept(void **state)
{
    (void)state;
    const char *const hashes[] = {WEIGHTS_SHA256, WEIGHTS_GIT_SHA1, WEIGHTS_SHA1};
    for (size_t i = 0; i < CZ_LENGTH(hashes); i++) {
        hub.behaviour.etag = hashes[i];
        hub.behaviour.n_damaged_downloads = 2;
        assert_fails(fetch(WEIGHTS, &err), CZ_ERR_FORMAT, "checksum", hashes[i]);
        assert_false(exists(cached(scratch_format("blobs/%s", hashes[i]))));
        assert_false(exists(cached(scratch_format("blobs/%s.incomplete", hashes[i]))));
        hub.behaviour.n_damaged_downloads = 1;
        assert_ok(fetch(WEIGHTS, &err));
        assert_content(path, MOCK_OLD_COMMIT);
        assert_int_equal(unlink(path), 0);
    }
}

static void damage_that_another_run_left_is_not_used(void **state)
{
    (void)state;
    hub.behaviour.etag = WEIGHTS_SHA256;
    plant("blobs/" WEIGHTS_SHA256 ".incomplete", "wrong");
    assert_ok(fetch(WEIGHTS, &err));
    assert_content(path, MOCK_OLD_COMMIT);

    assert_int_equal(unlink(path), 0);
    assert_int_equal(truncate(plant("blobs/" WEIGHTS_SHA256, "wrong"), MOCK_WEIGHTS_NBYTES), 0);
    assert_ok(fetch(WEIGHTS, &err));
    assert_content(path, MOCK_OLD_COMMIT);
}

static void the_size_need_not_be_announced(void **state)
{
    (void)state;
    hub.behaviour.hides_size = true;
    hub.behaviour.n_cut_downloads = 1;
    assert_ok(fetch(WEIGHTS, &err));
    assert_content(path, MOCK_OLD_COMMIT);
}

static void a_file_that_needs_xet_is_explained(void **state)
{
    (void)state;
    hub.behaviour.announced_nbytes = 60000000000;
    hub.behaviour.refuses_only_gets = true;
    refuse_next("400 Bad Request", 1);
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_IO, "Xet", "hf download " MOCK_ID " " WEIGHTS);
}

static void *fetch_weights(void *status)
{
    cz_repo *own = NULL;
    const char *file;
    if (cz_repo_open(MOCK_ID, NULL, &own, NULL) == CZ_OK)
        *(cz_status *)status = cz_repo_require(own, WEIGHTS, &file, NULL);
    cz_repo_close(own);
    return NULL;
}

static void of_several_callers_one_downloads(void **state)
{
    (void)state;
    assert_ok(fetch("config.json", &err)); /* Starts libcurl, which needs one thread for that. */
    pthread_t threads[4];
    cz_status statuses[CZ_LENGTH(threads)];
    for (size_t i = 0; i < CZ_LENGTH(threads); i++) {
        statuses[i] = CZ_ERR_ARGUMENT;
        assert_int_equal(pthread_create(&threads[i], NULL, fetch_weights, &statuses[i]), 0);
    }
    for (size_t i = 0; i < CZ_LENGTH(threads); i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(statuses[i], CZ_OK);
    }
    assert_int_equal(hub.n_gets, 2);
    assert_content(cached("snapshots/" MOCK_OLD_COMMIT "/" WEIGHTS), MOCK_OLD_COMMIT);
}

static int lock_weights(void)
{
    const char *lock_path = scratch_format("%s/hub/.locks/models--acme--tiny/111-model.lock", home);
    assert_ok(cz_make_parent_folders(lock_path, &err));
    const int lock = open(lock_path, O_RDWR | O_CREAT, 0600);
    assert_int_equal(flock(lock, LOCK_EX), 0);
    return lock;
}

static void a_download_by_huggingface_hub_is_waited_for(void **state)
{
    (void)state;
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
    const int lock = lock_weights();
    const char *part = plant(WEIGHTS_BLOB ".0a1b2c3d.incomplete", "");
    pthread_t thread;
    cz_status status = CZ_ERR_ARGUMENT;
    assert_int_equal(pthread_create(&thread, NULL, fetch_weights, &status), 0);
    for (off_t tenth = 1; tenth <= 10; tenth++) { /* For longer than a stuck one is waited for. */
        poll(NULL, 0, 350);
        assert_int_equal(truncate(part, MOCK_WEIGHTS_NBYTES / 10 * tenth), 0);
    }
    assert_int_equal(rename(part, cached(WEIGHTS_BLOB)), 0);
    close(lock);
    pthread_join(thread, NULL);
    assert_int_equal(status, CZ_OK);
    assert_int_equal(hub.n_gets, 0);
}

static void a_stuck_lock_does_not_hang_the_run(void **state)
{
    (void)state;
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
    const int lock = lock_weights();
    assert_ok(fetch(WEIGHTS, &err));
    close(lock);
    assert_contains(heard->text, "waiting for another process");
    assert_content(path, MOCK_OLD_COMMIT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        hub_test(a_download_resumes_across_tries_and_runs),
        hub_test(a_stalled_download_starts_over_if_it_must),
        hub_test(a_file_of_the_wrong_size_is_not_kept),
        hub_test(a_damaged_file_is_not_kept),
        hub_test(damage_that_another_run_left_is_not_used),
        hub_test(the_size_need_not_be_announced),
        hub_test(a_file_that_needs_xet_is_explained),
        hub_test(of_several_callers_one_downloads),
        hub_test(a_download_by_huggingface_hub_is_waited_for),
        hub_test(a_stuck_lock_does_not_hang_the_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
