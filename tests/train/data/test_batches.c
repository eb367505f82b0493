/* The order of rows, and batches of them. */
#include <string.h>

#include "tests/support/support.h"
#include "train/data/builder.h"
#include "train/data/shuffle.h"

#define MAX_ROWS 40
#define MAX_ROW_TOKENS 9

static void every_order_is_a_permutation(void **state)
{
    (void)state;
    const size_t counts[] = {1, 2, 3, 63, 64, 65, 256, 257, 4097, 100000};
    for (size_t i = 0; i < CZ_LENGTH(counts); i++) {
        bool *seen = scratch_alloc(counts[i], sizeof *seen);
        for (size_t position = 0; position < counts[i]; position++) {
            const size_t row = cz_permute(i, counts[i], position);
            assert_true(row < counts[i] && !seen[row]);
            seen[row] = true;
        }
    }
}

static void all_orders_are_equally_likely(void **state)
{
    (void)state;
    size_t counts[4][4][4] = {0};
    for (uint64_t i = 0; i < 24000; i++) {
        const uint64_t key = cz_mix(1, i);
        counts[cz_permute(key, 4, 0)][cz_permute(key, 4, 1)][cz_permute(key, 4, 2)]++;
    }
    for (size_t i = 0; i < 64; i++) {
        const size_t a = i / 16, b = i / 4 % 4, c = i % 4;
        if (a != b && b != c && a != c) /* One standard deviation is 31. */
            assert_near((double)counts[a][b][c], 1000, 125);
    }
}

typedef struct plain_row {
    size_t n_tokens;
    int32_t tokens[MAX_ROW_TOKENS]; /* The first is the row's index. */
    int32_t labels[MAX_ROW_TOKENS];
    bool was_seen;
    uint64_t seed;
} plain_row;

static cz_dataset *new_dataset(cz_train_task task, size_t vocab_size, size_t spill_nbytes)
{
    static const char *folder;
    folder = folder ? folder : scratch_folder();
    const cz_dataset_options options = {
        .vocab_size = vocab_size, .spill_dir = folder, .spill_nbytes = spill_nbytes};
    cz_dataset *dataset;
    assert_ok(cz_dataset_create(task, &options, &dataset, &err));
    return dataset;
}

static cz_dataset *random_dataset(test_rng *rng, plain_row *rows, size_t n_rows)
{
    const size_t vocab_size = 65534 + rng_below(rng, 4); /* Around the limit of two bytes. */
    const size_t spill_nbytes = rng_chance(rng, 0.1) ? 1 + rng_below(rng, 400) : 0;
    cz_dataset *dataset = new_dataset(CZ_TASK_CAUSAL_LM, vocab_size, spill_nbytes);
    for (size_t r = 0; r < n_rows; r++) {
        plain_row *row = &rows[r];
        const bool has_labels = rng_chance(rng, 0.1);
        row->n_tokens = 1 + rng_below(rng, MAX_ROW_TOKENS);
        for (size_t i = 0; i < row->n_tokens; i++) {
            row->tokens[i] = (int32_t)(i == 0 ? r : vocab_size - 1 - rng_below(rng, 5));
            row->labels[i] = has_labels ? (int32_t)rng_below(rng, 3) - 1 : row->tokens[i];
        }
        const cz_example example = {.tokens = row->tokens,
                                    .n_tokens = row->n_tokens,
                                    .labels = has_labels ? row->labels : NULL};
        assert_ok(cz_dataset_add_row(dataset, &example, &err));
    }
    assert_ok(cz_dataset_seal(dataset, NULL, "rows", &err));
    return dataset;
}

/* Whether the batch holds rows as they were added, none of them seen before. */
static bool take_batch(const cz_batch *batch, cz_row_totals totals, plain_row *rows)
{
    size_t n_targets = 0;
    for (size_t r = 0; r < batch->n_rows; r++) {
        const size_t start = batch->row_starts[r];
        plain_row *row = &rows[batch->tokens[start]];
        if (row->was_seen || batch->row_starts[r + 1] - start != row->n_tokens)
            return false;
        row->was_seen = true;
        row->seed = batch->row_seeds[r];
        for (size_t i = 0; i < row->n_tokens; i++) {
            const int32_t target = i + 1 < row->n_tokens ? row->labels[i + 1] : CZ_NO_TARGET;
            if (batch->tokens[start + i] != row->tokens[i] || batch->targets[start + i] != target)
                return false;
            n_targets += target != CZ_NO_TARGET;
        }
    }
    return batch->n_targets == n_targets && totals.n_targets == n_targets &&
           batch->n_rows == totals.n_rows && batch->n_tokens == totals.n_tokens &&
           batch->row_starts[batch->n_rows] == totals.n_tokens;
}

static bool take_epoch(const cz_dataset *dataset, cz_epoch epoch, size_t step, plain_row *rows)
{
    const cz_dataset_info *info = cz_dataset_describe(dataset);
    cz_batch batch;
    assert_ok(cz_batch_init(&batch, step, info->max_row_tokens, &err));
    bool is_right = true;
    for (size_t begin = 0; begin < info->n_rows + 2 * step; begin += step) {
        const cz_row_range range = {epoch, begin, begin + step};
        cz_dataset_fill(dataset, range, &batch);
        is_right &= take_batch(&batch, cz_dataset_count(dataset, range), rows);
    }
    cz_batch_clear(&batch);
    for (size_t r = 0; r < info->n_rows; r++) {
        is_right &= rows[r].was_seen;
        rows[r].was_seen = false;
    }
    return is_right;
}

static void an_epoch_has_each_row_once_however_it_is_dealt(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        test_rng rng = {seed, 0};
        plain_row rows[MAX_ROWS] = {0};
        const size_t n_rows = 1 + rng_below(&rng, MAX_ROWS);
        cz_dataset *dataset = random_dataset(&rng, rows, n_rows);
        const plain_row *watched = &rows[rng_below(&rng, n_rows)];

        bool is_right = take_epoch(dataset, (cz_epoch){seed, 0, true}, 1 + seed % 7, rows);
        const uint64_t row_seed = watched->seed;
        is_right &= take_epoch(dataset, (cz_epoch){seed, 0, false}, 3, rows);
        is_right &= watched->seed == row_seed;
        is_right &= take_epoch(dataset, (cz_epoch){seed, 1, true}, 2, rows);
        is_right &= watched->seed != row_seed;
        cz_dataset_free(dataset);
        if (!is_right)
            test_fail("seed %d", (int)seed);
    }
}

/* A hash of the rows' indices, in the epoch's order. */
static uint64_t order_of(const cz_dataset *dataset, cz_epoch epoch)
{
    cz_batch batch;
    assert_ok(cz_batch_init(&batch, MAX_ROWS, MAX_ROW_TOKENS, &err));
    cz_dataset_fill(dataset, (cz_row_range){epoch, 0, MAX_ROWS}, &batch);
    uint64_t hash = 0;
    for (size_t r = 0; r < batch.n_rows; r++)
        hash = cz_mix(hash, (uint64_t)batch.tokens[batch.row_starts[r]]);
    cz_batch_clear(&batch);
    return hash;
}

static void the_order_follows_seed_and_epoch(void **state)
{
    (void)state;
    plain_row rows[MAX_ROWS];
    cz_dataset *one = random_dataset(&(test_rng){1, 0}, rows, MAX_ROWS);
    cz_dataset *other = random_dataset(&(test_rng){2, 0}, rows, MAX_ROWS);
    const uint64_t order = order_of(one, (cz_epoch){5, 3, true});
    assert_int_equal(order, order_of(other, (cz_epoch){5, 3, true}));
    assert_int_not_equal(order, order_of(one, (cz_epoch){6, 3, true}));
    assert_int_not_equal(order, order_of(one, (cz_epoch){5, 4, true}));
    assert_int_not_equal(order, order_of(one, (cz_epoch){5, 3, false}));
    cz_dataset_free(other);
    cz_dataset_free(one);
}

static uint64_t fingerprint_of(const int32_t tokens[4], const int32_t *labels, size_t split)
{
    cz_dataset *dataset = new_dataset(CZ_TASK_CAUSAL_LM, 10, 0);
    const cz_example first = {.tokens = tokens, .n_tokens = split, .labels = labels};
    const cz_example second = {.tokens = tokens + split, .n_tokens = 4 - split};
    assert_ok(cz_dataset_add_row(dataset, &first, &err));
    assert_ok(cz_dataset_add_row(dataset, &second, &err));
    const uint64_t fingerprint = cz_dataset_describe(dataset)->fingerprint;
    cz_dataset_free(dataset);
    return fingerprint;
}

static void the_fingerprint_covers_what_training_sees(void **state)
{
    (void)state;
    const int32_t tokens[] = {1, 2, 3, 4};
    const uint64_t plain = fingerprint_of(tokens, NULL, 2);
    assert_int_equal(plain, fingerprint_of(tokens, tokens, 2));
    assert_int_not_equal(plain, fingerprint_of(tokens, NULL, 3));
    assert_int_not_equal(plain, fingerprint_of(tokens, (int32_t[]){1, CZ_NO_TARGET}, 2));
    assert_int_not_equal(plain, fingerprint_of((int32_t[]){3, 4, 1, 2}, NULL, 2));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_order_is_a_permutation),
        cmocka_unit_test(all_orders_are_equally_likely),
        cmocka_unit_test(an_epoch_has_each_row_once_however_it_is_dealt),
        cmocka_unit_test(the_order_follows_seed_and_epoch),
        cmocka_unit_test(the_fingerprint_covers_what_training_sees),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
