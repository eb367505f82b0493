#include "train/task.h"

const cz_task_info cz_tasks[CZ_TASK_UNDECIDED + 1] = {
    [CZ_TASK_CAUSAL_LM] =
        {
            .name = "causal-lm",
            .targets = CZ_TARGET_NEXT_TOKENS,
            .head = CZ_HEAD_LANGUAGE,
            .rows_an_example = 1,
            .peft_type = "CAUSAL_LM",
            .metrics = {"loss", "perplexity"},
        },
    [CZ_TASK_MASKED_LM] =
        {
            .name = "masked-lm",
            .targets = CZ_TARGET_MASKED_TOKENS,
            .head = CZ_HEAD_LANGUAGE,
            .rows_an_example = 1,
            .metrics = {"loss", "perplexity"},
        },
    [CZ_TASK_CLASSIFICATION] =
        {
            .name = "sequence-classification",
            .targets = CZ_TARGET_LABEL,
            .head = CZ_HEAD_CLASSIFIER,
            .rows_an_example = 1,
            .answer = "label",
            .peft_type = "SEQ_CLS",
            .metrics = {"loss", "accuracy", "f1"},
        },
    [CZ_TASK_SIMILARITY] =
        {
            .name = "sentence-similarity",
            .targets = CZ_TARGET_SCORE,
            .head = CZ_HEAD_SENTENCE,
            .rows_an_example = 2,
            .answer = "score",
            .peft_type = "FEATURE_EXTRACTION",
            .metrics = {"loss", "pearson", "spearman"},
        },
};

const char *const cz_task_names[CZ_TASK_UNDECIDED + 1] = {
    cz_tasks[CZ_TASK_CAUSAL_LM].name,
    cz_tasks[CZ_TASK_MASKED_LM].name,
    cz_tasks[CZ_TASK_CLASSIFICATION].name,
    cz_tasks[CZ_TASK_SIMILARITY].name,
    NULL,
};
