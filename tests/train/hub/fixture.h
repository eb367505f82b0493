/* A hub that the test runs itself, an empty cache, and a repo opened on them. */
#ifndef CZ_TESTS_TRAIN_HUB_FIXTURE_H
#define CZ_TESTS_TRAIN_HUB_FIXTURE_H

#include "core/folders.h"
#include "tests/support/support.h"
#include "tests/train/data/recorded_log.h"
#include "tests/train/hub/mock_hub.h"
#include "train/hub/cache.h"
#include "train/hub/repo.h"

#define WEIGHTS "model.safetensors"
#define WEIGHTS_BLOB "blobs/111-model"

extern mock_hub hub;
extern const char *home;
extern recorded_log *heard;
extern cz_repo *repo;
extern const char *path;
extern long waited_seconds;

int start(void **state);
int stop(void **state);
cz_status reopen(const char *name, cz_repo_options options, cz_error *err);
/* What a new run does first. */
cz_status fetch(const char *file, cz_error *err);
char *cached(const char *name);
bool exists(const char *file);
void assert_content(const char *file, const char *commit);
void refuse_next(const char *refusal, size_t n_refusals);
char *plant(const char *name, const char *text);
size_t requests_for_three_files(cz_repo_options options);

#define hub_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

#endif
