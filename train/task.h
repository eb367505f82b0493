/* What a model learns. Each task is a row of cz_tasks: ask for the property that you need, and
 * name a task only where one is being chosen. */
#ifndef CZ_TRAIN_TASK_H
#define CZ_TRAIN_TASK_H

#include <stdbool.h>
#include <stddef.h>

typedef enum cz_train_task {
    CZ_TASK_CAUSAL_LM,
    CZ_TASK_MASKED_LM,
    CZ_TASK_CLASSIFICATION,
    CZ_TASK_SIMILARITY,
    CZ_TASK_UNDECIDED, /* The data and the model will tell. Its row is all zeros. */
} cz_train_task;

/* What the loss compares the model's output with. */
typedef enum cz_target_kind {
    CZ_TARGET_NEXT_TOKENS = 1,
    CZ_TARGET_MASKED_TOKENS,
    CZ_TARGET_LABEL, /* One for each example. */
    CZ_TARGET_SCORE, /* One for each example. */
} cz_target_kind;

/* What follows the model's last block. */
typedef enum cz_head_kind {
    CZ_HEAD_LANGUAGE = 1, /* Logits over the vocabulary, for each token. */
    CZ_HEAD_CLASSIFIER,   /* Logits over the labels, for each example. */
    CZ_HEAD_SENTENCE,     /* No weights: the bare model, pooled into an embedding of each row. */
} cz_head_kind;

#define CZ_MAX_METRICS 3

typedef struct cz_task_info {
    char name[32]; /* As --task spells it. */
    cz_target_kind targets;
    cz_head_kind head;
    unsigned rows_an_example; /* In a batch: 2 where the model reads two texts separately. */
    const char *answer;       /* The word for an example's one target; NULL for tokens. */
    const char *peft_type;    /* An adapter's "task_type"; NULL where PEFT has none. */
    const char *metrics[CZ_MAX_METRICS]; /* The loss is first, and any NULLs are last. */
} cz_task_info;

extern const cz_task_info cz_tasks[CZ_TASK_UNDECIDED + 1];
/* The rows' names as a list that ends with NULL, which is what a flag's choices are. */
extern const char *const cz_task_names[CZ_TASK_UNDECIDED + 1];

static inline bool cz_task_predicts_next_tokens(cz_train_task task)
{
    return cz_tasks[task].targets == CZ_TARGET_NEXT_TOKENS;
}

static inline bool cz_task_predicts_masked_tokens(cz_train_task task)
{
    return cz_tasks[task].targets == CZ_TARGET_MASKED_TOKENS;
}

static inline bool cz_task_predicts_tokens(cz_train_task task)
{
    return cz_task_predicts_next_tokens(task) || cz_task_predicts_masked_tokens(task);
}

static inline bool cz_task_predicts_label(cz_train_task task)
{
    return cz_tasks[task].targets == CZ_TARGET_LABEL;
}

static inline bool cz_task_predicts_score(cz_train_task task)
{
    return cz_tasks[task].targets == CZ_TARGET_SCORE;
}

static inline bool cz_task_embeds_sentences(cz_train_task task)
{
    return cz_tasks[task].head == CZ_HEAD_SENTENCE;
}

static inline unsigned cz_task_rows_an_example(cz_train_task task)
{
    return cz_tasks[task].rows_an_example;
}

/* The language-modelling task that suits a model's attention. */
static inline cz_train_task cz_language_task(bool is_encoder)
{
    return is_encoder ? CZ_TASK_MASKED_LM : CZ_TASK_CAUSAL_LM;
}

#endif
