/* The input is three bytes that choose the options, and then a data file. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"
#include "tests/train/data/loading.h"

#define N_CHOICES 3

static void choose_options(const uint8_t choices[N_CHOICES])
{
    static char names[][4] = {"no", "yes"};
    static char *labels[] = {names[0], names[1]};
    static const cz_names given = {.names = labels, .count = CZ_LENGTH(labels)};
    options.task = (cz_train_task)(choices[0] % 5);
    options.use = (cz_data_use)(choices[0] / 5 % 3);
    style = (tokenizer_style)(choices[0] / 15 % N_STYLES);
    options.for_encoder = style == LIKE_BERT;
    options.n_types = style == LIKE_BERT ? 2 : 0;
    options.max_positions = 40;
    options.max_seq_length = choices[1] & 1 ? 5 : 0;
    options.packing = choices[1] & 2;
    options.max_rows = choices[1] & 4 ? 2 : 0;
    options.labels = choices[1] & 8 ? &given : NULL;
    options.labels_are_fixed = options.labels && options.use != CZ_DATA_TO_TRAIN;
    options.score_max = choices[1] & 16 ? 5 : 0;
    options.text_columns = choices[2] & 4 ? "a,b" : NULL;
    options.label_column = choices[2] & 8 ? "c" : NULL;
    options.mlm_probability = 0.5;
    options.log = NULL;
}

static void require_usable_rows(void)
{
    const cz_dataset_info *info = loaded();
    const cz_batch *batch = whole_batch((cz_epoch){1, 1, true});
    fuzz_require(info->n_rows > 0 && info->n_targets > 0);
    fuzz_require(options.max_rows == 0 || info->n_rows <= options.max_rows);
    fuzz_require(info->max_row_tokens <= options.max_positions);
    for (size_t row = 0; row < batch->n_rows; row++)
        fuzz_require(batch->row_starts[row] < batch->row_starts[row + 1]);
    for (size_t i = 0; i < batch->n_tokens; i++) {
        fuzz_require(batch->tokens[i] >= 0 && batch->tokens[i] < N_IDS);
        fuzz_require(batch->targets[i] >= CZ_NO_TARGET && batch->targets[i] < N_IDS);
        fuzz_require((size_t)batch->types[i] < cz_max(options.n_types, 1));
    }
    for (size_t i = 0; !cz_task_predicts_tokens(info->task) && i < batch->n_targets; i++) {
        const double answer = batch->answers[i];
        if (isnan(answer))
            fuzz_require(options.use == CZ_DATA_TO_PREDICT && !info->has_answers);
        else if (info->task == CZ_TASK_SIMILARITY)
            fuzz_require(fabs(answer) < 1.001);
        else
            fuzz_require(answer >= 0 && answer < (double)info->labels.count);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    static const char *const endings[] = {"txt", "jsonl", "csv", "tsv"};
    static const char *paths[CZ_LENGTH(endings)];
    if (!paths[0]) {
        start_loading(NULL);
        for (size_t i = 0; i < CZ_LENGTH(endings); i++)
            paths[i] = scratch_file(scratch_format(FUZZ_PATH ".%s", endings[i]), "");
    }
    if (nbytes < N_CHOICES)
        return 0;
    choose_options(data);
    const char *path = paths[data[2] % CZ_LENGTH(paths)];
    remove(path); /* Writing over a file would wait for the disk. */
    write_file(path, data + N_CHOICES, nbytes - N_CHOICES);
    cz_error err = {0};
    if (load_path(path, &err) == CZ_OK)
        require_usable_rows();
    else
        fuzz_require(!dataset && strstr(err.message, FUZZ_PATH));
    return 0;
}
