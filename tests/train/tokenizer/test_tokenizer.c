/* small/tokenizer.json was trained with the `tokenizers` library, 0.23, on the texts in
 * small/expected.json, without splitting them, so that a wrong split gives other ids. Each case
 * there replaces some of the tokenizer's top-level keys, and has that library's ids for each text.
 */
#include <string.h>
#include <utf8proc.h>

#include "core/json.h"
#include "tests/support/support.h"
#include "train/tokenizer/tokenizer.h"

#define SMALL TEST_SOURCE_DIR "/tests/train/tokenizer/small"
#define BYTES TEST_SOURCE_DIR "/tools/demo/small-model"
#define SMALL_END_ID 492

static cz_tokenizer *tokenizer;
static cz_token_list tokens;

static cz_status open_folder(const char *folder, int32_t fallback_end_id, cz_error *err)
{
    cz_tokenizer_close(tokenizer);
    tokenizer = NULL;
    cz_repo *repo;
    CZ_TRY(cz_repo_open(folder, NULL, &repo, err));
    const cz_status status = cz_tokenizer_open(repo, fallback_end_id, &tokenizer, err);
    cz_repo_close(repo);
    return status;
}

static cJSON *load(const char *path)
{
    cJSON *root;
    assert_ok(cz_json_load(cz_system_fs(), path, CZ_MIB, &root, &err));
    return root;
}

static void put(const char *folder, const char *name, const char *text)
{
    write_file(scratch_format("%s/%s", folder, name), text, strlen(text));
}

static char *print(const cJSON *value)
{
    char *text = cJSON_PrintUnformatted(value);
    char *copy = scratch_format("%s", text);
    cJSON_free(text);
    return copy;
}

/* A folder with the small tokenizer, in which `changes` replace keys of the file or its model. */
static const char *changed_folder(const char *changes_text)
{
    cJSON *root = load(SMALL "/tokenizer.json");
    cJSON *changes = cJSON_Parse(changes_text);
    for (const cJSON *change = changes->child; change; change = change->next) {
        cJSON *owner =
            cz_json_get(root, change->string) ? root : cJSON_GetObjectItem(root, "model");
        assert_true(
            cJSON_ReplaceItemInObject(owner, change->string, cJSON_Duplicate(change, true)));
    }
    const char *folder = scratch_folder();
    put(folder, "tokenizer.json", print(root));
    cJSON_Delete(changes);
    cJSON_Delete(root);
    return folder;
}

static void encode(const char *text, size_t nbytes)
{
    tokens.count = 0;
    assert_ok(cz_tokenizer_encode(tokenizer, text, nbytes, &tokens, &err));
}

/* As JSON. */
static const char *ids_of(const char *text)
{
    encode(text, strlen(text));
    const char *list = "";
    for (size_t i = 0; i < tokens.count; i++)
        list = scratch_format("%s%s%d", list, i > 0 ? "," : "", tokens.ids[i]);
    return scratch_format("[%s]", list);
}

static void assert_case(const char *folder, const cJSON *expected, int index)
{
    const cJSON *one = cJSON_GetArrayItem(cz_json_get(expected, "cases"), index);
    assert_ok(open_folder(folder, CZ_NO_TOKEN, &err));
    const cJSON *ids = cz_json_get(one, "ids")->child;
    for (const cJSON *text = cz_json_get(expected, "texts")->child; text; text = text->next) {
        const char *actual = ids_of(text->valuestring);
        if (strcmp(actual, print(ids)) != 0)
            test_fail("%s, %s: %s instead of %s", print(cz_json_get(one, "name")), print(text),
                      actual, print(ids));
        ids = ids->next;
    }
}

static void ids_equal_the_librarys(void **state)
{
    (void)state;
    cJSON *expected = load(SMALL "/expected.json");
    int index = 0;
    for (const cJSON *one = cz_json_get(expected, "cases")->child; one; one = one->next)
        assert_case(changed_folder(print(cz_json_get(one, "changes"))), expected, index++);
    assert_int_equal(index, 6);
    cJSON_Delete(expected);
}

static void older_forms_give_the_same_ids(void **state)
{
    (void)state;
    cJSON *expected = load(SMALL "/expected.json");
    cJSON *root = load(SMALL "/tokenizer.json");
    const cJSON *model = cz_json_get(root, "model");
    cJSON *strings = cJSON_CreateArray();
    const char *lines = "\xef\xbb\xbf#version: 0.2";
    const char *odd_lines = "#version: 0.2\r  ";
    for (const cJSON *pair = cz_json_get(model, "merges")->child; pair; pair = pair->next) {
        const char *line =
            scratch_format("%s %s", pair->child->valuestring, pair->child->next->valuestring);
        cJSON_AddItemToArray(strings, cJSON_CreateString(line));
        lines = scratch_format("%s\r\n%s", lines, line);
        odd_lines = scratch_format("%s\r%s \t", odd_lines, line);
    }
    assert_case(changed_folder(scratch_format("{\"merges\": %s}", print(strings))), expected, 0);

    const char *folder = scratch_folder();
    put(folder, "vocab.json", print(cz_json_get(model, "vocab")));
    assert_fails(open_folder(folder, 0, &err), CZ_ERR_NOT_FOUND, "merges.txt", "--tokenizer_name");
    put(folder, "merges.txt", "#version: 0.2\r\na a\r\nq z\r\n");
    assert_fails(open_folder(folder, 0, &err), CZ_ERR_FORMAT, "merges.txt, line 3", "\"qz\"");
    put(folder, "merges.txt", "");
    assert_fails(open_folder(folder, 0, &err), CZ_ERR_FORMAT, "merges.txt is empty");
    put(folder, "merges.txt", odd_lines);
    put(folder, "added_tokens.json", "{\"<b>\": 493, \"<|endoftext|>\": 492}");
    assert_case(folder, expected, 0);
    put(folder, "merges.txt", lines);
    assert_case(folder, expected, 0);
    put(folder, "tokenizer_config.json", "{\"add_prefix_space\": true}");
    assert_case(folder, expected, 1);

    cJSON_Delete(strings);
    cJSON_Delete(root);
    cJSON_Delete(expected);
}

static int32_t end_id_of(const char *folder)
{
    assert_ok(open_folder(folder, 7, &err));
    return cz_tokenizer_end_id(tokenizer);
}

static void the_settings_name_special_tokens(void **state)
{
    (void)state;
    const char *folder = changed_folder("{}");
    assert_int_equal(end_id_of(folder), 7);
    put(folder, "tokenizer_config.json", "{\"eos_token\": \"<|endoftext|>\", \"pad_token\": null}");
    assert_int_equal(end_id_of(folder), SMALL_END_ID);
    put(folder, "special_tokens_map.json",
        "{\"eos_token\": {\"content\": \"</s>\", \"lstrip\": true},"
        " \"additional_special_tokens\": [\"<x>\"]}");
    assert_int_equal(end_id_of(folder), SMALL_END_ID + 1);
    assert_string_equal(ids_of("<x>  </s>"), "[494,493]");
    put(folder, "tokenizer_config.json",
        "{\"eos_token\": \"<e>\", \"added_tokens_decoder\": {\"494\": {\"content\": \"<e>\"},"
        " \"493\": {\"content\": \"<p>\", \"rstrip\": true}}}");
    assert_int_equal(end_id_of(folder), SMALL_END_ID + 2);
    assert_string_equal(ids_of("<p> <e>"), "[493,494]");
}

static void a_byte_without_a_token_is_unknown_or_left_out(void **state)
{
    (void)state;
    const char *const model = "\"added_tokens\": [], \"merges\": [[\"a\", \"b\"]],"
                              "\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2, \"?\": 3}";
    assert_ok(open_folder(changed_folder(scratch_format("{%s}", model)), 0, &err));
    assert_string_equal(ids_of("axxb x"), "[2]");
    assert_ok(
        open_folder(changed_folder(scratch_format("{%s, \"unk_token\": \"?\"}", model)), 0, &err));
    assert_string_equal(ids_of("axxb"), "[0,3,3,1]");
}

static void what_would_change_the_ids_is_refused_by_name(void **state)
{
    (void)state;
    const char *const refused[][2] = {
        {"{\"type\": \"WordLevel\"}", "WordLevel"},
        {"{\"model\": {\"unk_id\": 0, \"vocab\": [[\"a\", 0]]}}", "Unigram"},
        {"{\"dropout\": 0.1}", "dropout"},
        {"{\"end_of_word_suffix\": \"</w>\"}", "end_of_word_suffix"},
        {"{\"normalizer\": {\"type\": \"Sequence\", \"normalizers\": [{\"type\": \"Nmt\"}]}}",
         "Nmt"},
        {"{\"normalizer\": {\"type\": \"Replace\", \"pattern\": {\"Regex\": \" +\"}}}", "Regex"},
        {"{\"pre_tokenizer\": {\"type\": \"Whitespace\"}}", "Whitespace"},
        {"{\"pre_tokenizer\": {\"type\": \"Split\", \"behavior\": \"Removed\"}}", "Removed"},
        {"{\"post_processor\": {\"type\": \"Other\"}}", "Other"},
    };
    for (size_t i = 0; i < CZ_LENGTH(refused); i++)
        assert_fails(open_folder(changed_folder(refused[i][0]), 0, &err), CZ_ERR_UNSUPPORTED,
                     "tokenizer.json", refused[i][1]);
}

static const char *folder_splitting_by(const char *regex)
{
    return changed_folder(scratch_format("{\"pre_tokenizer\": {\"type\": \"Split\", \"behavior\": "
                                         "\"Isolated\", \"pattern\": {\"Regex\": \"%s\"}}}",
                                         regex));
}

static void a_doubtful_regex_is_refused(void **state)
{
    (void)state;
    const char *const refused[][2] = {
        {"a\\\\w", "\\w"}, {"a$", "\"$\""},   {"a{1,2}+", "}+"},     {"[a&&b]", "&&"},
        {"(?m:.)", "(?m"}, {"a*", "no text"}, {"(a", "parenthesis"},
    };
    for (size_t i = 0; i < CZ_LENGTH(refused); i++)
        assert_fails(open_folder(folder_splitting_by(refused[i][0]), 0, &err), CZ_ERR_UNSUPPORTED,
                     "tokenizer.json", refused[i][1]);

    const char *text = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!b";
    assert_ok(open_folder(folder_splitting_by("(?:a|aa)+b"), 0, &err));
    assert_fails(
        cz_tokenizer_encode_each(tokenizer, &(cz_text){text, strlen(text)}, 1, &tokens, &err),
        CZ_ERR_UNSUPPORTED, "regex", "limit");
}

static void other_sentencepiece_models_are_refused(void **state)
{
    (void)state;
#define PIECE "\n\3\n\1a"
#define BPE "\22\2\30\2"
    const char *const refused[][2] = {
        {PIECE, "Unigram"},
        {PIECE BPE, "remove_extra_whitespaces"},
        {PIECE BPE "\32\3\22\1x", "precompiled_charsmap"},
    };
    const char *folder = scratch_folder();
    for (size_t i = 0; i < CZ_LENGTH(refused); i++) {
        put(folder, "tokenizer.model", refused[i][0]);
        assert_fails(open_folder(folder, 0, &err), CZ_ERR_UNSUPPORTED, "tokenizer.model",
                     refused[i][1]);
    }
    put(folder, "tokenizer.model", "IQ== 0\nIg== 1\n");
    assert_fails(open_folder(folder, 0, &err), CZ_ERR_FORMAT, "not a SentencePiece model");
    put(folder, "tokenizer_config.json", "{\"tokenizer_class\": \"T5Tokenizer\"}");
    assert_fails(open_folder(folder, 0, &err), CZ_ERR_UNSUPPORTED, "T5Tokenizer");
}

/* As roberta-base's do, the files leave them to the class that the model_type implies. */
static void the_model_type_names_special_tokens(void **state)
{
    (void)state;
    const char *folder = scratch_folder();
    put(folder, "vocab.json", "{\"<s>\": 0, \"<pad>\": 1, \"</s>\": 2, \"<mask>\": 3}");
    put(folder, "merges.txt", "#version: 0.2\n");
    put(folder, "config.json", "{\"model_type\": \"roberta\"}");
    assert_int_equal(end_id_of(folder), 2);
    assert_int_equal(cz_tokenizer_mask_id(tokenizer), 3);
    assert_int_equal(cz_tokenizer_n_wrapping(tokenizer, true), 4);
}

static void damaged_files_are_explained(void **state)
{
    (void)state;
    const char *const damaged[][2] = {
        {"{\"vocab\": []}", "vocabulary"},
        {"{\"vocab\": {\"a\": -1}}", "\"a\""},
        {"{\"vocab\": {\"a\": 0, \"b\": 0}}", "both"},
        {"{\"merges\": [\"a b c\"]}", "\"a b c\""},
        {"{\"merges\": [[\"a\"]]}", "two strings"},
        {"{\"added_tokens\": [{\"id\": 492}]}", "content"},
        {"{\"added_tokens\": [{\"id\": 900, \"content\": \"<x>\"}]}", "900"},
        {"{\"added_tokens\": [{\"id\": null, \"content\": \"<x>\"}]}", "\"<x>\""},
    };
    for (size_t i = 0; i < CZ_LENGTH(damaged); i++)
        assert_fails(open_folder(changed_folder(damaged[i][0]), 0, &err), CZ_ERR_FORMAT,
                     "tokenizer.json", damaged[i][1]);
}

static bool survives_round_trip(const char *text, size_t nbytes)
{
    encode(text, nbytes);
    cz_string decoded = {0};
    assert_ok(cz_tokenizer_decode(tokenizer, tokens.ids, tokens.count, &decoded, &err));
    const bool is_same = decoded.length == nbytes && memcmp(decoded.data, text, nbytes) == 0;
    free(decoded.data);
    return is_same;
}

static void decoding_undoes_encoding(void **state)
{
    (void)state;
    static const size_t limits[] = {0x21, 0x80, 0x80, 0x800, 0xd800, 0x110000};
    assert_ok(open_folder(SMALL, 0, &err));
    assert_true(survives_round_trip("a<|endoftext|>b", 15));
    for (uint64_t seed = 0; seed < 2000; seed++) {
        test_rng rng = {seed, 0};
        utf8proc_uint8_t text[4 * 40];
        size_t nbytes = 0;
        for (size_t n = rng_below(&rng, 40); n > 0; n--) {
            const int32_t c = (int32_t)rng_below(&rng, limits[rng_below(&rng, CZ_LENGTH(limits))]);
            if (utf8proc_codepoint_valid(c))
                nbytes += (size_t)utf8proc_encode_char(c, text + nbytes);
        }
        if (!survives_round_trip((const char *)text, nbytes))
            test_fail("seed %d", (int)seed);
    }
}

/* In quadratic time, these would outlast the test's limit. */
static void long_runs_are_encoded(void **state)
{
    (void)state;
    const size_t nbytes = 2 * CZ_MIB;
    char *text = scratch_alloc(nbytes, 1);
    assert_ok(open_folder(SMALL, 0, &err));
    for (const char *c = "a \n1<"; *c; c++) {
        memset(text, *c, nbytes - 1);
        text[nbytes - 1] = '!';
        assert_true(survives_round_trip(text, nbytes));
    }
}

static void the_byte_tokenizer_gives_each_byte_its_value(void **state)
{
    (void)state;
    assert_int_equal(end_id_of(BYTES), 256);
    assert_string_equal(ids_of("A \n\x7f\xc2\xad<|endoftext|>"), "[65,32,10,127,194,173,256]");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ids_equal_the_librarys),
        cmocka_unit_test(older_forms_give_the_same_ids),
        cmocka_unit_test(the_settings_name_special_tokens),
        cmocka_unit_test(a_byte_without_a_token_is_unknown_or_left_out),
        cmocka_unit_test(what_would_change_the_ids_is_refused_by_name),
        cmocka_unit_test(a_doubtful_regex_is_refused),
        cmocka_unit_test(other_sentencepiece_models_are_refused),
        cmocka_unit_test(the_model_type_names_special_tokens),
        cmocka_unit_test(damaged_files_are_explained),
        cmocka_unit_test(decoding_undoes_encoding),
        cmocka_unit_test(long_runs_are_encoded),
        cmocka_unit_test(the_byte_tokenizer_gives_each_byte_its_value),
    };
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    cz_tokenizer_close(tokenizer);
    free(tokens.ids);
    return n_failed;
}
