/* Folders and the cache, with and without a server. */
#include <string.h>
#include <unistd.h>

#include "tests/train/hub/fixture.h"

static void a_folder_needs_no_server(void **state)
{
    (void)state;
    write_file(scratch_format("%s/config.json", home), "{}", 2);
    assert_ok(reopen(home, (cz_repo_options){0}, &err));
    assert_ok(cz_repo_require(repo, "config.json", &path, &err));
    assert_string_equal(read_file(path, NULL), "{}");
    assert_ok(cz_repo_find(repo, "vocab.json", &path, &err));
    assert_null(path);
    assert_fails(cz_repo_require(repo, WEIGHTS, &path, &err), CZ_ERR_NOT_FOUND, home, WEIGHTS);
    assert_null(cz_repo_commit(repo));
    assert_int_equal(hub.n_heads, 0);
}

static void bad_names_are_refused_before_any_request(void **state)
{
    (void)state;
    const char *const names[] = {"./out/model", "/no/such", "a/b/c", "a b", "a--b", "a/", ""};
    for (size_t i = 0; i < CZ_LENGTH(names); i++)
        assert_fails(reopen(names[i], (cz_repo_options){0}, &err), CZ_ERR_NOT_FOUND, "no folder");
    assert_fails(reopen(scratch_file("config.json", "{}"), (cz_repo_options){0}, &err),
                 CZ_ERR_CONFIG, "is a file");
    assert_fails(reopen(MOCK_ID, (cz_repo_options){.revision = "../x"}, &err), CZ_ERR_CONFIG,
                 "revision");
    assert_fails(fetch("../config.json", &err), CZ_ERR_FORMAT, "cannot be the name");
    setenv("HF_TOKEN", "hf_test\nsecond line", 1);
    assert_fails(fetch("config.json", &err), CZ_ERR_CONFIG, "HF_TOKEN");
    setenv("HF_ENDPOINT", hub.url + strlen("http://"), 1);
    assert_fails(fetch("config.json", &err), CZ_ERR_CONFIG, "HF_ENDPOINT");
    assert_int_equal(hub.n_heads, 0);
}

static void the_cache_has_the_shared_layout(void **state)
{
    (void)state;
    setenv("HF_HUB_ETAG_TIMEOUT", "1500000000", 1);
    assert_ok(fetch(WEIGHTS, &err));
    assert_string_equal(path, cached("snapshots/" MOCK_OLD_COMMIT "/" WEIGHTS));
    assert_content(path, MOCK_OLD_COMMIT);
    char target[64] = "";
    assert_true(readlink(path, target, sizeof target - 1) > 0);
    assert_string_equal(target, "../../" WEIGHTS_BLOB);
    assert_string_equal(read_file(cached("refs/main"), NULL), MOCK_OLD_COMMIT);
    assert_near(heard->last_done, MOCK_WEIGHTS_NBYTES, 0);
    assert_near(heard->last_total, MOCK_WEIGHTS_NBYTES, 0);

    assert_ok(cz_repo_find(repo, "missing.json", &path, &err));
    assert_null(path);
    assert_true(exists(cached(".no_exist/" MOCK_OLD_COMMIT "/missing.json")));
    assert_ok(cz_repo_require(repo, "1_Pooling/a b.json", &path, &err));
    assert_content(path, MOCK_OLD_COMMIT);

    assert_ok(reopen(MOCK_ID, (cz_repo_options){.revision = "refs/pr/1"}, &err));
    assert_ok(cz_repo_require(repo, WEIGHTS, &path, &err));
    assert_true(exists(cached("refs/refs/pr/1")));
}

static void the_environment_places_the_cache(void **state)
{
    (void)state;
    const char *const settings[][3] = {
        {"HOME", home, "/.cache/huggingface/hub/"},
        {"XDG_CACHE_HOME", "~/xdg", "/xdg/huggingface/hub/"},
        {"HF_HOME", "~/hf/", "/hf/hub/"},
        {"HF_HUB_CACHE", "~/own", "/own/"},
        {"HF_HUB_CACHE", "$HOME/$PART.${PART}x/$UNSET/${PART", "/a.ax/$UNSET/${PART/"},
    };
    unsetenv("HF_HOME");
    setenv("PART", "a", 1);
    for (size_t i = 0; i < CZ_LENGTH(settings); i++) {
        setenv(settings[i][0], settings[i][1], 1);
        assert_ok(fetch("config.json", &err));
        assert_contains(path, scratch_format("%s%smodels--acme--tiny/", home, settings[i][2]));
    }
}

static void no_request_is_needless(void **state)
{
    (void)state;
    assert_int_equal(requests_for_three_files((cz_repo_options){.trust_cache = true}), 5);
    assert_int_equal(requests_for_three_files((cz_repo_options){0}), 1);
    assert_int_equal(requests_for_three_files((cz_repo_options){.trust_cache = true}), 0);
    assert_int_equal(requests_for_three_files((cz_repo_options){.revision = MOCK_OLD_COMMIT}), 0);
    assert_int_equal(unlink(cached(WEIGHTS_BLOB)), 0); /* Its link now leads nowhere. */
    assert_int_equal(requests_for_three_files((cz_repo_options){0}), 3);
}

static void all_files_come_from_one_commit(void **state)
{
    (void)state;
    assert_ok(fetch("config.json", &err));
    hub.behaviour.main_commit = MOCK_NEW_COMMIT;
    assert_ok(cz_repo_require(repo, WEIGHTS, &path, &err));
    assert_content(path, MOCK_OLD_COMMIT);
    assert_string_equal(cz_repo_commit(repo), MOCK_OLD_COMMIT);

    assert_ok(fetch(WEIGHTS, &err));
    assert_content(path, MOCK_NEW_COMMIT);
    assert_string_equal(read_file(cached("refs/main"), NULL), MOCK_NEW_COMMIT);
}

static void without_a_server_the_cache_serves(void **state)
{
    (void)state;
    assert_ok(fetch("config.json", &err));
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_ok(fetch("config.json", &err));
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_NOT_FOUND, "not in the cache", "HF_HUB_OFFLINE");
    assert_fails(reopen("acme/other", (cz_repo_options){0}, &err), CZ_ERR_NOT_FOUND,
                 "HF_HUB_OFFLINE");
    assert_int_equal(hub.n_heads, 1);

    unsetenv("HF_HUB_OFFLINE");
    mock_hub_stop(&hub);
    assert_ok(fetch("config.json", &err));
    assert_contains(heard->text, "cached copy");
    assert_ok(cz_repo_find(repo, "vocab.json", &path, &err));
    assert_null(path);
    assert_false(exists(cached(".no_exist/" MOCK_OLD_COMMIT "/vocab.json")));
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_NOT_FOUND, "not in the cache", "can be reached");
    assert_ok(reopen("acme/other", (cz_repo_options){0}, &err));
    assert_fails(cz_repo_find(repo, "config.json", &path, &err), CZ_ERR_IO, hub.url, "network");
}

static void a_server_that_goes_away_makes_no_file_missing(void **state)
{
    (void)state;
    assert_ok(fetch("config.json", &err));
    mock_hub_stop(&hub);
    assert_fails(cz_repo_find(repo, "vocab.json", &path, &err), CZ_ERR_IO, "vocab.json");
}

static void a_bare_404_leaves_no_note(void **state)
{
    (void)state;
    const char *const refusals[] = {
        "404 Not Found",
        scratch_format("404 Not Found\r\nX-Repo-Commit: %s", MOCK_OLD_COMMIT),
        "404 Not Found\r\nX-Error-Code: EntryNotFound",
    };
    for (size_t i = 0; i < CZ_LENGTH(refusals); i++) {
        assert_ok(fetch("config.json", &err));
        refuse_next(refusals[i], SIZE_MAX);
        assert_ok(cz_repo_find(repo, WEIGHTS, &path, &err));
        refuse_next(NULL, 0);
        assert_ok(cz_repo_find(repo, WEIGHTS, &path, &err)); /* A run gets one answer. */
        assert_null(path);
        assert_false(exists(cached(".no_exist/" MOCK_OLD_COMMIT "/" WEIGHTS)));
    }
    assert_ok(fetch("config.json", &err));
    refuse_next("404 Not Found", 1);
    assert_ok(cz_repo_find(repo, WEIGHTS, &path, &err));
    assert_non_null(path);

    hub.behaviour.is_mirror = true;
    assert_ok(cz_repo_find(repo, "missing.json", &path, &err));
    assert_null(path);
    refuse_next("404 Not Found", SIZE_MAX);
    assert_ok(fetch(WEIGHTS, &err));
    assert_contains(heard->text, "cached copy");
}

static void a_download_drops_a_wrong_note(void **state)
{
    (void)state;
    const char *note = plant(".no_exist/" MOCK_OLD_COMMIT "/" WEIGHTS, "");
    assert_ok(fetch(WEIGHTS, &err));
    assert_false(exists(note));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        hub_test(a_folder_needs_no_server),
        hub_test(bad_names_are_refused_before_any_request),
        hub_test(the_cache_has_the_shared_layout),
        hub_test(the_environment_places_the_cache),
        hub_test(no_request_is_needless),
        hub_test(all_files_come_from_one_commit),
        hub_test(without_a_server_the_cache_serves),
        hub_test(a_server_that_goes_away_makes_no_file_missing),
        hub_test(a_bare_404_leaves_no_note),
        hub_test(a_download_drops_a_wrong_note),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
