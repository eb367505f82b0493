/* Refusals, retries and logins. */
#include <string.h>

#include "tests/train/hub/fixture.h"

static void the_token_stays_with_the_hub(void **state)
{
    (void)state;
    static mock_hub store;
    mock_hub_start(&store);
    hub.behaviour.store_url = store.url;
    write_file(scratch_format("%s/token", home), "hf_test\r\n", 9);
    requests_for_three_files((cz_repo_options){0});
    mock_hub_stop(&store);
    assert_true(exists(cached(WEIGHTS_BLOB)));
    assert_int_equal(hub.n_with_token, hub.n_heads + hub.n_gets);
    assert_int_equal(store.n_heads, 0);
    assert_int_equal(store.n_gets, 1);
    assert_int_equal(store.n_with_token, 0);

    hub.n_with_token = 0;
    setenv("HF_TOKEN", "hf_other", 1);
    assert_ok(fetch(WEIGHTS, &err));
    assert_int_equal(hub.n_with_token, 0);
}

static void refusals_are_explained(void **state)
{
    (void)state;
    assert_fails(fetch("missing.json", &err), CZ_ERR_NOT_FOUND, MOCK_ID, "missing.json");
    assert_ok(reopen("acme/other", (cz_repo_options){0}, &err));
    assert_fails(cz_repo_find(repo, WEIGHTS, &path, &err), CZ_ERR_NOT_FOUND, "spelling",
                 "HF_TOKEN");
    assert_ok(reopen(MOCK_ID, (cz_repo_options){.revision = "v9"}, &err));
    assert_fails(cz_repo_find(repo, WEIGHTS, &path, &err), CZ_ERR_NOT_FOUND, "no revision \"v9\"");
    refuse_next("403 Forbidden\r\nX-Error-Code: GatedRepo", 1);
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_IO, "gated");
    refuse_next("200 OK", 1);
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_FORMAT, "X-Repo-Commit");
    refuse_next("302 Found\r\nLocation: /again", 11);
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_IO, "redirects more");
    hub.behaviour.etag = "../outside";
    assert_fails(fetch(WEIGHTS, &err), CZ_ERR_FORMAT, "ETag");
    assert_int_equal(hub.n_gets, 0);

    hub.behaviour.etag = NULL;
    refuse_next("503 Busy", 2);
    assert_ok(fetch(WEIGHTS, &err));
}

static void rate_limits_are_waited_for(void **state)
{
    (void)state;
    const struct {
        const char *refusal;
        bool only_gets;
        long seconds; /* For five refusals. */
    } cases[] = {
        {"429 Slow\r\nRateLimit: \"api\";r=0;t=59\r\nRetry-After: 1", false, 300},
        {"429 Slow\r\nRateLimit: \"api\";r=7;t=59\r\nRetry-After: 1", false, 10},
        {"429 Slow\r\nratelimit: \"resolvers\"; r=0; t=9", true, 50},
        {"503 Busy\r\nRetry-After: 4", true, 25},
        {"429 Slow", false, 23},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        waited_seconds = 0;
        hub.behaviour.refuses_only_gets = cases[i].only_gets;
        refuse_next(cases[i].refusal, 5);
        assert_ok(fetch(scratch_format("%zu.json", i), &err));
        assert_int_equal(waited_seconds, cases[i].seconds);
    }
    waited_seconds = 0;
    refuse_next("429 Slow\r\nRetry-After: 86399", 1);
    assert_fails(cz_repo_find(repo, WEIGHTS, &path, &err), CZ_ERR_IO, "429", "86400 s");
    assert_int_equal(waited_seconds, 0);
}

static void a_busy_hub_is_waited_for_only_where_the_cache_cannot_tell(void **state)
{
    (void)state;
    assert_ok(fetch("config.json", &err));
    refuse_next("429 Slow\r\nRetry-After: 4", 2);
    assert_ok(fetch("config.json", &err));
    assert_int_equal(waited_seconds, 0);
    assert_ok(cz_repo_find(repo, "tokenizer_config.json", &path, &err));
    assert_non_null(path);
    assert_int_equal(waited_seconds, 5);
}

static void a_failed_connection_is_retried_unless_the_model_is_cached(void **state)
{
    (void)state;
    assert_ok(fetch("config.json", &err));
    mock_hub_stop(&hub);
    assert_ok(fetch("config.json", &err));
    assert_int_equal(waited_seconds, 0);
    setenv("HF_HOME", scratch_folder(), 1);
    assert_fails(fetch("config.json", &err), CZ_ERR_IO, "network");
    assert_int_equal(waited_seconds, 23);
}

static void assert_fails_and_shows_no_password(const char *file)
{
    cz_error err = {0};
    assert_int_not_equal(fetch(file, &err), CZ_OK);
    assert_null(strstr(err.message, "s3cr"));
    assert_null(strstr(heard->text, "s3cr"));
}

static void a_password_is_sent_to_the_hub_and_never_shown(void **state)
{
    (void)state;
    static mock_hub store;
    mock_hub_start(&store);
    hub.behaviour.store_url = store.url;
    const char *host = hub.url + strlen("http://");
    setenv("HF_TOKEN", "hf_test", 1);
    setenv("HF_ENDPOINT", scratch_format("http://me:s3cr%%40t@%s/", host), 1);
    requests_for_three_files((cz_repo_options){0});
    mock_hub_stop(&store);
    assert_int_equal(hub.n_with_login, hub.n_heads + hub.n_gets);
    assert_int_equal(store.n_with_login, 0);

    refuse_next("401 Unauthorized", 1);
    assert_fails_and_shows_no_password("vocab.json");
    mock_hub_stop(&hub);
    setenv("HF_HOME", scratch_folder(), 1);
    const char *const starts[] = {"http://me:s3cr@t@", "me:s3cret@", "http://me:s3cr/t@"};
    for (size_t i = 0; i < CZ_LENGTH(starts); i++) {
        setenv("HF_ENDPOINT", scratch_format("%s%s", starts[i], host), 1);
        assert_fails_and_shows_no_password("vocab.json");
    }
    setenv("HF_ENDPOINT", hub.url, 1);
    setenv("http_proxy", scratch_format("wrong://me:s3cret@%s", host), 1);
    assert_fails_and_shows_no_password("vocab.json");
}

static void a_profile_chooses_the_token(void **state)
{
    (void)state;
    const char *stored = "[oauth-work2]\nhf_token = hf_other\n\n"
                         "[oauth-work]\nrefresh_token = hf_other\nhf_token = hf_test\n";
    write_file(scratch_format("%s/stored_tokens", home), stored, strlen(stored));
    setenv("HF_TOKEN", "hf_other", 1);
    setenv("HF_PROFILE", "work", 1);
    assert_ok(fetch("config.json", &err));
    assert_int_equal(hub.n_with_token, 2);

    setenv("HF_TOKEN", "hf_test", 1);
    setenv("HF_PROFILE", "unknown", 1);
    assert_ok(reopen("acme/other", (cz_repo_options){0}, &err));
    assert_fails(cz_repo_find(repo, WEIGHTS, &path, &err), CZ_ERR_NOT_FOUND, "HF_PROFILE");
    assert_int_equal(hub.n_with_token, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        hub_test(the_token_stays_with_the_hub),
        hub_test(refusals_are_explained),
        hub_test(rate_limits_are_waited_for),
        hub_test(a_busy_hub_is_waited_for_only_where_the_cache_cannot_tell),
        hub_test(a_failed_connection_is_retried_unless_the_model_is_cached),
        hub_test(a_password_is_sent_to_the_hub_and_never_shown),
        hub_test(a_profile_chooses_the_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
