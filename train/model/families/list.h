/* The families that czero can train. To add one:
 *
 *   1. Copy the nearest file of this folder. Give its cz_family the tensors' names, a reader of
 *      config.json (see train/model/standard_keys.h) and a block (see train/model/layers.h).
 *   2. Name the family here and in list.c, and its file in train/model/CMakeLists.txt.
 *   3. Add it to tests/python/programs/test_families.py, which compares it with transformers. */
#ifndef CZ_TRAIN_MODEL_FAMILIES_LIST_H
#define CZ_TRAIN_MODEL_FAMILIES_LIST_H

#include "train/model/family.h"

extern const cz_family cz_family_gpt2;
extern const cz_family cz_family_llama;
extern const cz_family cz_family_qwen2;
extern const cz_family cz_family_qwen3;
extern const cz_family cz_family_mistral;
extern const cz_family cz_family_gemma3;
extern const cz_family cz_family_phi3;
extern const cz_family cz_family_roberta;
extern const cz_family cz_family_bert;

extern const cz_family *const cz_families[]; /* All of them, and then NULL. */

const cz_family *cz_family_find(const char *type); /* NULL if there is none. */

#endif
