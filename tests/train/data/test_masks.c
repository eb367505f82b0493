/* Rows for a masked language model. */
#include <math.h>
#include <string.h>

#include "tests/train/data/loading.h"

static int start(void **state)
{
    start_loading(state);
    style = LIKE_BERT;
    options.for_encoder = true;
    return 0;
}

/* The rows before masking, with a dot for each token that was chosen. */
static const char *unchosen_of(const char *name, const char *text)
{
    char *tokens = scratch_format("%s", rows_of(name, text));
    const char *targets = shown_targets();
    for (size_t i = 0; tokens[i]; i++) {
        if (targets[i] != '-' && targets[i] != '|')
            tokens[i] = '.';
    }
    return tokens;
}

static void blocks_are_wrapped_and_special_tokens_stay(void **state)
{
    (void)state;
    options.mlm_probability = 1;
    assert_string_equal(unchosen_of("a.txt", "abcdefghi"), "^..../|^..../|");
    assert_string_equal(shown_targets(), "-abcd-|-efgh-|");
    assert_contains(heard->text, "dropped a tail of 1 token");
    assert_string_equal(unchosen_of("a.csv", "text\nab\ncdefg\n"), "^.././|^..../|");
    assert_string_equal(shown_targets(), "-ab-c-|-defg-|");
    options.packing = false;
    assert_string_equal(unchosen_of("a.csv", "text\nab\ncdefg\n"), "^../|^..../|");
    assert_contains(heard->text, "1 of 2 rows were truncated");
}

static void tokenized_rows_are_masked_unless_they_have_labels(void **state)
{
    (void)state;
    assert_string_equal(rows_of("a.json", "{\"input_ids\": [1, 259, 3], \"labels\": [1, 2, -100]}"),
                        "1?3|");
    assert_string_equal(shown_targets(), "12-|");
    assert_int_equal(n_tokenizer_calls, 0);
    options.mlm_probability = 1;
    assert_string_equal(unchosen_of("a.json", "{\"input_ids\": [257, 1, 2, 258]}"), "^../|");
    assert_string_equal(shown_targets(), "-12-|");
    assert_fails(load("a.json", "{\"input_ids\": [257, 258]}", &err), CZ_ERR_FORMAT,
                 "no token to predict");
    options.mlm_probability = 1.5;
    assert_fails(load("a.txt", "abcdefgh", &err), CZ_ERR_CONFIG, "--mlm_probability");
    options.mlm_probability = 1;
    style = LIKE_GPT2;
    assert_fails(load("a.txt", "abcdefgh", &err), CZ_ERR_CONFIG, "mask_token");
}

static void load_letters(size_t count)
{
    char *text = scratch_alloc(count + 1, 1);
    for (size_t i = 0; i < count; i++)
        text[i] = (char)(i % 7 == 6 ? ' ' : 'a' + i % 26);
    options.max_positions = 102;
    assert_ok(load("a.txt", text, &err));
}

static void assert_share(size_t count, size_t n_draws, double share)
{
    const double deviation = sqrt((double)n_draws * share * (1 - share));
    assert_near((double)count, (double)n_draws * share, 4 * deviation);
}

static void masks_have_their_rates_and_are_new_each_epoch(void **state)
{
    (void)state;
    const size_t n_letters = 200000;
    load_letters(n_letters);
    bool *was_chosen = scratch_alloc(loaded()->n_tokens, sizeof *was_chosen);
    for (uint64_t epoch = 0; epoch < 3; epoch++) {
        const cz_batch *batch = whole_batch((cz_epoch){.seed = 7, .index = epoch});
        size_t n_masked = 0, n_kept = 0, n_again = 0;
        for (size_t i = 0; i < batch->n_tokens; i++) {
            const bool is_chosen = batch->targets[i] != CZ_NO_TARGET;
            assert_true(batch->targets[i] < END_ID && batch->tokens[i] < N_IDS);
            n_masked += is_chosen && batch->tokens[i] == MASK_ID;
            n_kept += batch->tokens[i] == batch->targets[i];
            n_again += is_chosen && was_chosen[i];
            was_chosen[i] = is_chosen;
        }
        assert_share(batch->n_targets, n_letters, 0.15);
        assert_share(n_masked, batch->n_targets, 0.8 + 0.1 / N_IDS);
        assert_share(n_kept, batch->n_targets, 0.1 + 0.1 / N_IDS);
        if (epoch > 0)
            assert_share(n_again, batch->n_targets, 0.15);
    }
}

/* A hash of an epoch's rows that their order does not change. */
static uint64_t masks_of(cz_epoch epoch, size_t batch_rows)
{
    cz_batch batch;
    assert_ok(cz_batch_init(&batch, batch_rows, loaded()->max_row_tokens, &err));
    uint64_t sum = 0;
    for (size_t begin = 0; begin < loaded()->n_rows; begin += batch_rows) {
        const cz_row_range range = {epoch, begin, begin + batch_rows};
        cz_dataset_fill(dataset, range, &batch);
        assert_int_equal(cz_dataset_count(dataset, range).n_targets, batch.n_targets);
        for (size_t r = 0; r < batch.n_rows; r++) {
            const size_t at = batch.row_starts[r];
            const size_t nbytes = (batch.row_starts[r + 1] - at) * sizeof(int32_t);
            sum += cz_hash_bytes(cz_hash_bytes(0, batch.tokens + at, nbytes), batch.targets + at,
                                 nbytes);
        }
    }
    cz_batch_clear(&batch);
    return sum;
}

static void masks_follow_seed_and_epoch_but_not_the_batches(void **state)
{
    (void)state;
    load_letters(2300);
    const uint64_t fingerprint = loaded()->fingerprint;
    for (uint64_t seed = 0; seed < 30; seed++) {
        const uint64_t masks = masks_of((cz_epoch){seed, 2, false}, 23);
        assert_int_equal(masks, masks_of((cz_epoch){seed, 2, true}, 1 + seed % 9));
        assert_int_not_equal(masks, masks_of((cz_epoch){seed, 3, false}, 23));
        assert_int_not_equal(masks, masks_of((cz_epoch){seed + 1, 2, false}, 23));
    }
    options.use = CZ_DATA_TO_EVALUATE;
    options.mlm_probability = 0.150001;
    load_letters(2300);
    assert_int_equal(masks_of((cz_epoch){1, 2, false}, 5), masks_of((cz_epoch){3, 4, true}, 7));
    assert_int_not_equal(fingerprint, loaded()->fingerprint);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(blocks_are_wrapped_and_special_tokens_stay, start),
        cmocka_unit_test_setup(tokenized_rows_are_masked_unless_they_have_labels, start),
        cmocka_unit_test_setup(masks_have_their_rates_and_are_new_each_epoch, start),
        cmocka_unit_test_setup(masks_follow_seed_and_epoch_but_not_the_batches, start),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
