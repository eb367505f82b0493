#include "tests/train/hub/fixture.h"

#include <string.h>

mock_hub hub;
const char *home;
recorded_log *heard;
cz_repo *repo;
const char *path;
long waited_seconds;

static void pretend_to_wait(long seconds)
{
    waited_seconds += seconds;
}

int start(void **state)
{
    (void)state;
    mock_hub_start(&hub);
    home = scratch_folder();
    heard = recorded_log_new();
    waited_seconds = 0;
    clearenv();
    setenv("HF_ENDPOINT", hub.url, 1);
    setenv("HF_HOME", home, 1);
    return 0;
}

int stop(void **state)
{
    (void)state;
    cz_repo_close(repo);
    repo = NULL;
    mock_hub_stop(&hub);
    return 0;
}

cz_status reopen(const char *name, cz_repo_options options, cz_error *err)
{
    cz_repo_close(repo);
    options.log = &heard->log;
    options.wait = pretend_to_wait;
    return cz_repo_open(name, &options, &repo, err);
}

/* What a new run does first. */
cz_status fetch(const char *file, cz_error *err)
{
    CZ_TRY(reopen(MOCK_ID, (cz_repo_options){0}, err));
    return cz_repo_require(repo, file, &path, err);
}

char *cached(const char *name)
{
    return scratch_format("%s/hub/models--acme--tiny/%s", home, name);
}

bool exists(const char *file)
{
    return cz_is_file(cz_system_fs(), file);
}

void assert_content(const char *file, const char *commit)
{
    size_t nbytes;
    const char *bytes = read_file(file, &nbytes);
    assert_int_equal(nbytes, strstr(file, WEIGHTS) ? MOCK_WEIGHTS_NBYTES : 90);
    for (size_t i = 0; i < nbytes; i++) {
        if (bytes[i] != mock_byte(commit, i))
            test_fail("byte %zu of %s is wrong", i, file);
    }
}

void refuse_next(const char *refusal, size_t n_refusals)
{
    hub.behaviour.refusal = refusal;
    hub.behaviour.n_refusals = n_refusals;
}

char *plant(const char *name, const char *text)
{
    char *file = cached(name);
    assert_ok(cz_make_parent_folders(file, &err));
    write_file(file, text, strlen(text));
    return file;
}

size_t requests_for_three_files(cz_repo_options options)
{
    const size_t before = hub.n_heads + hub.n_gets;
    assert_ok(reopen(MOCK_ID, options, &err));
    assert_ok(cz_repo_require(repo, "config.json", &path, &err));
    assert_ok(cz_repo_find(repo, "missing.json", &path, &err));
    assert_ok(cz_repo_require(repo, WEIGHTS, &path, &err));
    assert_content(path, MOCK_OLD_COMMIT);
    return hub.n_heads + hub.n_gets - before;
}
