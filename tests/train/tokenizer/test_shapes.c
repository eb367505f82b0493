/* The folders in shapes/ hold a small tokenizer of each family, with what the `tokenizers` library
 * or, for the older files, transformers makes of shapes/texts.json. make.py there wrote them. */
#include <omp.h>
#include <string.h>

#include "core/json.h"
#include "tests/support/support.h"
#include "train/tokenizer/tokenizer.h"
#include "train/tokenizer/unicode.h"

#define SHAPES TEST_SOURCE_DIR "/tests/train/tokenizer/shapes"

static const char *const shapes[] = {
    "llama2",           "mistral",     "few-bytes", "llama3",     "qwen2",        "nemo",
    "roberta",          "own-regex",   "bert",      "bert-cased", "older-qwen2",  "older-roberta",
    "older-bert-cased", "older-llama", "phi4-mini", "gemma3",     "after-spaces",
};

static const char *shape;
static cz_repo *repo;
static cz_tokenizer *tokenizer;
static cJSON *corpus;
static cJSON *expected;

static void close_shape(void)
{
    cJSON_Delete(expected);
    cJSON_Delete(corpus);
    cz_tokenizer_close(tokenizer);
    cz_repo_close(repo);
}

static void open_shape(const char *name)
{
    close_shape();
    shape = name;
    const char *folder = scratch_format(SHAPES "/%s", name);
    const char *path = scratch_format("%s/expected.json", folder);
    assert_ok(cz_repo_open(folder, NULL, &repo, &err));
    assert_ok(cz_tokenizer_open(repo, CZ_NO_TOKEN, &tokenizer, &err));
    assert_ok(cz_json_load(cz_system_fs(), SHAPES "/texts.json", CZ_MIB, &corpus, &err));
    assert_ok(cz_json_load(cz_system_fs(), path, CZ_MIB, &expected, &err));
}

static const char *text_at(int index)
{
    return cJSON_GetStringValue(cJSON_GetArrayItem(cz_json_get(corpus, "texts"), index));
}

static int number_at(const cJSON *list, int index)
{
    return cJSON_GetArrayItem(list, index)->valueint;
}

static cz_token_list encode(const char *text)
{
    cz_token_list tokens = {0};
    assert_ok(cz_tokenizer_encode(tokenizer, text, strlen(text), &tokens, &err));
    return tokens;
}

static void assert_ids(const cz_token_list *actual, const cJSON *list, const char *what)
{
    size_t i = 0;
    const cJSON *id = list->child;
    for (; id && i < actual->count && actual->ids[i] == id->valueint; id = id->next)
        i++;
    if (id || i < actual->count)
        test_fail("%s: id %zu differs for %s", shape, i, what);
}

static void ids_equal_the_librarys(void **state)
{
    (void)state;
    for (size_t s = 0; s < CZ_LENGTH(shapes); s++) {
        open_shape(shapes[s]);
        for (int i = 0; text_at(i); i++) {
            cz_token_list tokens = encode(text_at(i));
            assert_ids(&tokens, cJSON_GetArrayItem(cz_json_get(expected, "ids"), i), text_at(i));
            free(tokens.ids);
        }
        assert_int_equal(cz_tokenizer_n_ids(tokenizer), cz_json_get(expected, "n_ids")->valueint);
    }
}

/* A case is [first text, second text or null, limit, ids, types]. */
static void assert_wrapped(const cJSON *one, cz_wrapped *row)
{
    const bool is_pair = !cJSON_IsNull(cJSON_GetArrayItem(one, 1));
    cz_token_list first = encode(text_at(number_at(one, 0)));
    cz_token_list second = encode(is_pair ? text_at(number_at(one, 1)) : "");
    const size_t limit = (size_t)number_at(one, 2);
    const size_t n_wrapping = cz_tokenizer_n_wrapping(tokenizer, is_pair);
    const cz_token_list *other = is_pair ? &second : NULL;
    assert_ok(cz_tokenizer_wrap(tokenizer, &first, other, limit, row, &err));
    assert_ids(&row->tokens, cJSON_GetArrayItem(one, 3), scratch_format("a row of %zu", limit));
    assert_ids(&row->types, cJSON_GetArrayItem(one, 4), scratch_format("%zu types", limit));
    assert_int_equal(row->was_cut, row->tokens.count != first.count + second.count + n_wrapping);
    assert_fails(cz_tokenizer_wrap(tokenizer, &first, other, n_wrapping, row, &err), CZ_ERR_CONFIG,
                 "--max_seq_length");
    free(second.ids);
    free(first.ids);
}

static void rows_are_wrapped_and_cut_as_by_the_library(void **state)
{
    (void)state;
    cz_wrapped row = {0};
    for (size_t s = 0; s < CZ_LENGTH(shapes); s++) {
        open_shape(shapes[s]);
        for (const cJSON *one = cz_json_get(expected, "wrapped")->child; one; one = one->next)
            assert_wrapped(one, &row);
    }
    free(row.types.ids);
    free(row.tokens.ids);
}

static void ids_are_decoded_as_by_the_library(void **state)
{
    (void)state;
    for (size_t s = 0; s < CZ_LENGTH(shapes); s++) {
        open_shape(shapes[s]);
        cz_string text = {0};
        for (int i = 1; i <= 7; i += 6) {
            cz_token_list tokens = encode(text_at(i));
            assert_ok(cz_tokenizer_decode(tokenizer, tokens.ids, tokens.count, &text, &err));
            free(tokens.ids);
        }
        assert_string_equal(text.data, cz_json_get(expected, "decoded")->valuestring);
        free(text.data);
    }
}

static void special_tokens_are_those_of_transformers(void **state)
{
    (void)state;
    for (size_t s = 0; s < CZ_LENGTH(shapes); s++) {
        if (!cz_starts_with(shapes[s], "older-"))
            continue;
        open_shape(shapes[s]);
        int32_t roles[] = {cz_tokenizer_begin_id(tokenizer), cz_tokenizer_end_id(tokenizer),
                           cz_tokenizer_pad_id(tokenizer), cz_tokenizer_mask_id(tokenizer)};
        assert_ids(&(cz_token_list){.ids = roles, .count = 4}, cz_json_get(expected, "roles"),
                   "the roles");
        cz_token_list special = {0};
        for (int32_t id = 0; (size_t)id < cz_tokenizer_n_ids(tokenizer); id++) {
            if (cz_tokenizer_is_special(tokenizer, id))
                assert_ok(cz_token_list_append(&special, &id, 1, &err));
        }
        assert_ids(&special, cz_json_get(expected, "special"), "the special ids");
        free(special.ids);
    }
}

/* Scraps of the texts, joined at random. */
static cz_string random_text(test_rng *rng, size_t nbytes)
{
    const size_t n_texts = (size_t)cJSON_GetArraySize(cz_json_get(corpus, "texts"));
    cz_string text = {0};
    while (text.length < nbytes) {
        const char *source = text_at((int)rng_below(rng, n_texts));
        size_t begin = rng_below(rng, strlen(source) + 1);
        size_t end = cz_min(begin + rng_below(rng, 24), strlen(source));
        while (!cz_starts_character(source[begin]))
            begin--;
        while (!cz_starts_character(source[end]))
            end++;
        assert_ok(cz_string_append(&text, source + begin, end - begin, &err));
    }
    return text;
}

/* Frees the list. */
static void assert_same_as_whole(const char *text, cz_token_list actual)
{
    cz_token_list whole = encode(text);
    if (whole.count != actual.count ||
        (whole.count > 0 && memcmp(whole.ids, actual.ids, whole.count * sizeof *whole.ids) != 0))
        test_fail("%s: the parts differ from the whole of \"%.300s\"", shape, text);
    free(whole.ids);
    free(actual.ids);
}

static void pieces_give_the_ids_of_the_whole(void **state)
{
    (void)state;
    for (size_t s = 0; s < CZ_LENGTH(shapes); s++) {
        open_shape(shapes[s]);
        size_t n_cuts = 0;
        for (uint64_t seed = 0; seed < 200; seed++) {
            test_rng rng = {seed, 0};
            cz_string text = random_text(&rng, 200);
            cz_token_list tokens = {0};
            for (size_t done = 0, end = 0, used; done < text.length; done += used) {
                end = cz_min(end + 1 + rng_below(&rng, 1 + seed % 8), text.length);
                const cz_text piece = {text.data + done, end - done};
                const cz_piece_place place = {done == 0, end == text.length};
                assert_ok(cz_tokenizer_encode_piece(tokenizer, piece, place, &used, &tokens, &err));
                n_cuts += used > 0 && !place.is_last;
            }
            assert_same_as_whole(text.data, tokens);
            free(text.data);
        }
        assert_true(strcmp(shape, "own-regex") == 0 ? n_cuts == 0 : n_cuts > 500);
    }
}

static void threads_give_the_ids_of_one(void **state)
{
    (void)state;
    const size_t sizes[] = {10, 150 * CZ_KIB, 1, 300, 40 * CZ_KIB};
    enum {
        N_TEXTS = CZ_LENGTH(sizes)
    };
    for (size_t s = 0; s < CZ_LENGTH(shapes); s++) {
        open_shape(shapes[s]);
        test_rng rng = {s, 0};
        cz_string strings[N_TEXTS];
        cz_text texts[N_TEXTS + 1] = {[N_TEXTS] = {"", 0}};
        cz_token_list lists[N_TEXTS + 1] = {{0}};
        for (size_t i = 0; i < N_TEXTS; i++) {
            strings[i] = random_text(&rng, sizes[i]);
            texts[i] = (cz_text){strings[i].data, strings[i].length};
        }
        assert_ok(cz_tokenizer_encode_each(tokenizer, texts, N_TEXTS + 1, lists, &err));
        assert_int_equal(lists[N_TEXTS].count, 0);
        for (size_t i = 0; i < N_TEXTS; i++) {
            assert_same_as_whole(strings[i].data, lists[i]);
            free(strings[i].data);
        }
    }
}

/* In quadratic time, these would outlast the test's limit. */
static void long_runs_are_encoded(void **state)
{
    (void)state;
    const char *const names[] = {"llama2", "qwen2", "nemo", "bert"};
    const char *const units[] = {"aaaa", "AAAA", "    ", "\xcc\x81\xcc\xa3"};
    const size_t nbytes = CZ_MIB / 2;
    char *text = scratch_alloc(nbytes + 2, 1);
    text[nbytes] = '!';
    for (size_t s = 0; s < CZ_LENGTH(names); s++) {
        open_shape(names[s]);
        for (size_t u = 0; u < CZ_LENGTH(units); u++) {
            for (size_t i = 0; i < nbytes; i++)
                text[i] = units[u][i % 4];
            cz_token_list tokens = encode(text);
            assert_true(tokens.count > 0);
            free(tokens.ids);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ids_equal_the_librarys),
        cmocka_unit_test(rows_are_wrapped_and_cut_as_by_the_library),
        cmocka_unit_test(ids_are_decoded_as_by_the_library),
        cmocka_unit_test(special_tokens_are_those_of_transformers),
        cmocka_unit_test(pieces_give_the_ids_of_the_whole),
        cmocka_unit_test(threads_give_the_ids_of_one),
        cmocka_unit_test(long_runs_are_encoded),
    };
    omp_set_num_threads(3);
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    close_shape();
    return n_failed;
}
