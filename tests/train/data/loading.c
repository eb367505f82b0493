#include "tests/train/data/loading.h"

#include <string.h>

#include "core/json.h"

#define SPECIAL(name, type) "{\"SpecialToken\": {\"id\": \"" name "\", \"type_id\": " #type "}}"
#define TEXT(name, type) "{\"Sequence\": {\"id\": \"" name "\", \"type_id\": " #type "}}"
#define TEMPLATE(single, pair)                                                                     \
    "{\"type\": \"TemplateProcessing\", \"single\": [" single "], \"pair\": [" pair "], "          \
    "\"special_tokens\": {\"<s>\": {\"id\": \"<s>\", \"ids\": [257], \"tokens\": [\"<s>\"]}, "     \
    "\"<sep>\": {\"id\": \"<sep>\", \"ids\": [258], \"tokens\": [\"<sep>\"]}}}"

#define LLAMA_FIRST SPECIAL("<s>", 0) "," TEXT("A", 0)
#define BERT_FIRST LLAMA_FIRST "," SPECIAL("<sep>", 0)

static const char *const post_processors[N_STYLES] = {
    [LIKE_GPT2] = "null",
    [LIKE_LLAMA] = TEMPLATE(LLAMA_FIRST, LLAMA_FIRST "," SPECIAL("<s>", 1) "," TEXT("B", 1)),
    [LIKE_BERT] = TEMPLATE(BERT_FIRST, BERT_FIRST "," TEXT("B", 1) "," SPECIAL("<sep>", 1)),
};

static const char *const settings[N_STYLES] = {
    [LIKE_GPT2] = "\"eos_token\": \"<|endoftext|>\"",
    [LIKE_LLAMA] = "\"eos_token\": \"<|endoftext|>\", \"bos_token\": \"<s>\", \"chat_template\": "
                   "\"{% for message in messages %}{{'<|im_start|>' + message['role'] + '\\n' + "
                   "message['content'] + '<|im_end|>' + '\\n'}}{% endfor %}{% if "
                   "add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}\"",
    [LIKE_BERT] = "\"cls_token\": \"<s>\", \"sep_token\": \"<sep>\", \"mask_token\": \"<mask>\"",
};

tokenizer_style style;
size_t n_tokenizer_calls;
recorded_log *heard;
cz_dataset_options options;
cz_dataset *dataset;

static cz_repo *repos[N_STYLES];
static cz_tokenizer *tokenizers[N_STYLES];
static cz_batch batch;

static const char *write_tokenizer(void)
{
    static const char *const names[] = {"<s>", "<sep>", "<mask>", "<|im_start|>", "<|im_end|>"};
    cJSON *json =
        cJSON_Parse(read_file(TEST_SOURCE_DIR "/tools/demo/small-model/tokenizer.json", NULL));
    cJSON *added = cJSON_GetObjectItem(json, "added_tokens");
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        cJSON *token = cJSON_Duplicate(added->child, true);
        cJSON_ReplaceItemInObject(token, "id", cJSON_CreateNumber((double)(BEGIN_ID + i)));
        cJSON_ReplaceItemInObject(token, "content", cJSON_CreateString(names[i]));
        cJSON_AddItemToArray(added, token);
    }
    cJSON_ReplaceItemInObject(json, "post_processor", cJSON_Parse(post_processors[style]));
    const char *folder = scratch_folder();
    char *text = cJSON_PrintUnformatted(json);
    write_file(scratch_format("%s/tokenizer.json", folder), text, strlen(text));
    free(text);
    cJSON_Delete(json);
    text =
        scratch_format("{\"tokenizer_class\": \"PreTrainedTokenizerFast\", %s}", settings[style]);
    write_file(scratch_format("%s/tokenizer_config.json", folder), text, strlen(text));
    return folder;
}

static cz_status get_tokenizer(void *context, cz_tokenizer **out, cz_error *err)
{
    (void)context;
    n_tokenizer_calls++;
    if (style == UNREADABLE)
        return cz_fail(err, CZ_ERR_NOT_FOUND, "there is no tokenizer");
    if (!repos[style]) {
        CZ_TRY(cz_repo_open(write_tokenizer(), NULL, &repos[style], err));
        CZ_TRY(cz_tokenizer_open(repos[style], CZ_NO_TOKEN, &tokenizers[style], err));
    }
    *out = tokenizers[style];
    return CZ_OK;
}

int start_loading(void **state)
{
    (void)state;
    style = LIKE_GPT2;
    heard = recorded_log_new();
    n_tokenizer_calls = 0;
    /* What needs Python is tested from there. */
    assert_int_equal(setenv("CZERO_PYTHON", "/nonexistent", true), 0);
    assert_int_equal(setenv("CZERO_CACHE", scratch_folder(), true), 0);
    options = (cz_dataset_options){.task = CZ_TASK_UNDECIDED,
                                   .vocab_size = N_IDS,
                                   .max_positions = 6,
                                   .packing = true,
                                   .mlm_probability = 0.15,
                                   .get_tokenizer = get_tokenizer,
                                   .log = &heard->log};
    return 0;
}

int start_chatting(void **state)
{
    start_loading(state);
    style = LIKE_LLAMA;
    options.max_positions = 100;
    return 0;
}

int end_loading(void **state)
{
    (void)state;
    cz_batch_clear(&batch);
    cz_dataset_free(dataset);
    for (size_t i = 0; i < N_STYLES; i++) {
        cz_tokenizer_close(tokenizers[i]);
        cz_repo_close(repos[i]);
    }
    return 0;
}

cz_status load_path(const char *path, cz_error *err)
{
    cz_dataset_free(dataset);
    heard->text = "";
    return cz_dataset_load(path, &options, &dataset, err);
}

cz_status load(const char *name, const char *text, cz_error *err)
{
    return load_path(scratch_file(name, text), err);
}

const cz_dataset_info *loaded(void)
{
    return cz_dataset_describe(dataset);
}

const cz_batch *whole_batch(cz_epoch epoch)
{
    const cz_dataset_info *info = loaded();
    const size_t n_rows = info->n_rows * cz_task_rows_an_example(info->task);
    const cz_row_range range = {epoch, 0, info->n_rows};
    cz_batch_clear(&batch);
    assert_ok(cz_batch_init(&batch, n_rows, info->max_row_tokens, &err));
    cz_dataset_fill(dataset, range, &batch);
    const cz_row_totals totals = cz_dataset_count(dataset, range);
    assert_true(info->has_blocks ? batch.n_rows >= n_rows : batch.n_rows == n_rows);
    assert_int_equal(totals.n_rows, info->n_rows);
    assert_int_equal(totals.n_tokens, batch.n_tokens);
    assert_int_equal(totals.n_targets, batch.n_targets);
    assert_int_equal(info->n_tokens, batch.n_tokens);
    if (epoch.seed == 0 && epoch.index == 0)
        assert_int_equal(info->n_targets, batch.n_targets);
    return &batch;
}

static char shown(int32_t id)
{
    if (id == CZ_NO_TARGET)
        return '-';
    return (char)(id >= END_ID ? "$^/?<>"[id - END_ID] : id < 10 ? '0' + id : id);
}

static const char *shown_rows(const int32_t *ids)
{
    char *text = scratch_alloc(batch.n_tokens + batch.n_rows + 1, 1);
    for (size_t row = 0; row < batch.n_rows; row++) {
        for (size_t i = batch.row_starts[row]; i < batch.row_starts[row + 1]; i++)
            text[i + row] = shown(ids[i]);
        text[batch.row_starts[row + 1] + row] = '|';
    }
    return text;
}

const char *shown_tokens(void)
{
    return shown_rows(whole_batch((cz_epoch){0})->tokens);
}

const char *shown_targets(void)
{
    return shown_rows(whole_batch((cz_epoch){0})->targets);
}

const char *learnt_of(const char *rows)
{
    assert_ok(load("a.jsonl", rows, &err));
    const char *learnt = "";
    for (const char *target = shown_targets(); *target; target++) {
        if (*target != '-')
            learnt = scratch_format("%s%c", learnt, *target);
    }
    return learnt;
}

const char *shown_types(void)
{
    return shown_rows(whole_batch((cz_epoch){0})->types);
}

const char *shown_answers(void)
{
    const char *text = "";
    whole_batch((cz_epoch){0});
    for (size_t i = 0; i < batch.n_targets; i++)
        text = scratch_format("%s%g ", text, batch.answers[i]);
    return text;
}

const char *shown_labels(void)
{
    const char *text = "";
    for (size_t i = 0; i < loaded()->labels.count; i++)
        text = scratch_format("%s%s ", text, loaded()->labels.names[i]);
    return text;
}

const char *rows_of(const char *name, const char *text)
{
    assert_ok(load(name, text, &err));
    return shown_tokens();
}
