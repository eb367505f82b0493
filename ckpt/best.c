#include "ckpt/best.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/find.h"
#include "ckpt/formats/native/manifest.h"
#include "ckpt/formats/native/tags.h"
#include "ckpt/hf/model_config.h"

static cz_best_tag in_manifest(const cz_fs *fs, const char *tag_dir)
{
    cz_manifest manifest = {0};
    cJSON *state = NULL;
    cz_error fault;
    size_t step = 0;
    if (cz_manifest_read(fs, tag_dir, &manifest, &fault) == CZ_OK && manifest.user_state)
        cz_json_parse(manifest.user_state, strlen(manifest.user_state), tag_dir, 1, &state, &fault);
    cz_json_size(cz_json_get(cz_json_get(state, "best"), "step"), &step);
    cJSON_Delete(state);
    cz_manifest_clear(&manifest);
    return (cz_best_tag){step, cz_step_tag(step)};
}

/* Older releases of transformers record only the folder, whose name ends in the step. */
static cz_best_tag in_trainer_state(const cz_fs *fs, const char *tag_dir)
{
    char *dir = NULL;
    cJSON *state = NULL;
    cz_best_tag best = {0};
    if (cz_parent_folder(tag_dir, &dir, NULL) == CZ_OK)
        cz_model_json_load(fs, dir, CZ_TRAINER_STATE, &state, NULL);
    const char *folder = cJSON_GetStringValue(cz_json_get(state, "best_model_checkpoint"));
    const char *dash = folder ? strrchr(folder, '-') : NULL;
    if (dash)
        best.step = strtoull(dash + 1, NULL, 10);
    snprintf(best.name.text, sizeof best.name.text, CZ_TRAINER_PREFIX "%" PRIu64, best.step);
    cJSON_Delete(state);
    free(dir);
    return best;
}

cz_best_tag cz_find_best_tag(const cz_fs *fs, const char *dir)
{
    char *tag_dir = NULL;
    cz_error fault;
    if (cz_find_tag(fs, dir, NULL, &tag_dir, &fault) != CZ_OK)
        return (cz_best_tag){0};
    cz_best_tag best = in_trainer_state(fs, tag_dir);
    if (best.step == 0)
        best = in_manifest(fs, tag_dir);
    free(tag_dir);
    return best;
}
