/* The checkpoints in cases/, and copies of them to damage. */
#ifndef CZ_TESTS_CKPT_FORMATS_DEEPSPEED_CASES_H
#define CZ_TESTS_CKPT_FORMATS_DEEPSPEED_CASES_H

#include "ckpt/ckpt.h"
#include "tests/support/support.h"

#define CASES_DIR TEST_SOURCE_DIR "/tests/ckpt/formats/deepspeed/cases"

/* The folder of a case's tag. NULL means the one that its expected values are of. */
const char *case_tag(const char *name, const char *tag);
cz_ckpt *open_case(const char *name);

/* Copies a tag's folder, under the same name unless `as` gives another. */
const char *copy_tag(const char *dir, const char *as);
void copy_file(const char *from, const char *to);
cz_names list_names(const char *dir);

/* Reads one role in a walk, and checks that no element comes twice or never. Unless NULL, `values`
 * gets the tensors in their own types, by entry and in scratch memory. */
cz_status walk_role(cz_table *table, cz_role role, void ***values, cz_error *err);

/* Opens a tag and walks its weights. */
cz_status consolidate(const cz_fs *fs, const char *dir, cz_error *err);

#endif
