/* Rows of a prompt and its completion, and the flags that say which part of a row is learnt. */
#ifndef CZ_TRAIN_DATA_PROMPTS_H
#define CZ_TRAIN_DATA_PROMPTS_H

#include "train/data/loader.h"

/* Between an instruction and its context, and where there is no chat template, its answer. */
#define CZ_PROMPT_BREAK "\n\n"

/* Once the columns are chosen: makes them rows of messages if they go through the chat template. */
cz_status cz_choose_prompt_form(cz_loader *l, cz_error *err);

/* Refuses a flag that asks to learn only a part which such rows do not have. */
cz_status cz_check_learnt_part(const cz_loader *l, cz_error *err);

/* Replaces `prompt` with the row's, followed by its context. The completion is the row's own. */
cz_status cz_read_prompt(const cz_loader *l, const cJSON *row, cz_string *prompt,
                         const char **completion, cz_error *err);

/* Whether the row is skipped, and counted, because its question or its answer is blank. */
bool cz_skips_exchange(cz_loader *l, const char *prompt, const char *completion, size_t line);

#endif
