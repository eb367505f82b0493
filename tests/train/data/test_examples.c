/* Rows with a label or a score, and the choice of the task. */
#include <string.h>
#include <time.h>

#include "tests/train/data/loading.h"

static cz_train_task task_of(const char *name, const char *text)
{
    assert_ok(load(name, text, &err));
    return loaded()->task;
}

static const char *answers_of(const char *name, const char *text)
{
    assert_ok(load(name, text, &err));
    return shown_answers();
}

static void give_labels(size_t count, const char *const *names)
{
    static cz_names labels;
    labels = (cz_names){.names = scratch_alloc(count, sizeof(char *)), .count = count};
    for (size_t i = 0; i < count; i++)
        labels.names[i] = scratch_format("%s", names[i]);
    options.labels = &labels;
}

static void the_columns_decide_the_task(void **state)
{
    (void)state;
    assert_int_equal(task_of("a.csv", "text,score\nabcdef,1\n"), CZ_TASK_CAUSAL_LM);
    assert_int_equal(task_of("a.csv", "text,category\nabcdef,x\n"), CZ_TASK_CAUSAL_LM);
    assert_int_equal(task_of("a.csv", "Review,Label\na,x\nb,y\n"), CZ_TASK_CLASSIFICATION);
    assert_contains(heard->text, "the task is sequence-classification");
    assert_contains(heard->text, "the text is in \"Review\", the label in \"Label\"");
    assert_int_equal(task_of("a.csv", "sentence1,sentence2,score\na,b,1\n"), CZ_TASK_SIMILARITY);
    assert_int_equal(task_of("a.json", "{\"input_ids\": [1, 2], \"labels\": [1, 2]}"),
                     CZ_TASK_CAUSAL_LM);
    assert_int_equal(task_of("a.json", "{\"input_ids\": [1], \"labels\": 0}\n"
                                       "{\"input_ids\": [2], \"labels\": 1}"),
                     CZ_TASK_CLASSIFICATION);
    options.for_encoder = true;
    assert_int_equal(task_of("a.json", "{\"input_ids\": [1, 2], \"labels\": [1, 2]}"),
                     CZ_TASK_MASKED_LM);
    options.label_column = "stars";
    assert_int_equal(task_of("a.csv", "text,stars\na,1\nb,5\n"), CZ_TASK_CLASSIFICATION);
    options.score_max = 5;
    assert_int_equal(task_of("a.csv", "left,right,stars\na,b,1\n"), CZ_TASK_SIMILARITY);
}

static void a_key_that_only_the_first_row_lacks_is_not_ignored(void **state)
{
    (void)state;
    const char *rows = "{\"text\": \"abcdef\"}\n{\"text\": \"b\", \"label\": 1}";
    cz_train_task task;
    assert_fails(cz_dataset_find_task(scratch_file("a.json", rows), &options, &task, &err),
                 CZ_ERR_FORMAT, "line 2", "\"label\"", "first row");
    assert_int_equal(task_of("a.json", "{\"text\": \"a\", \"label\": 0}\n"
                                       "{\"LABEL\": 1, \"note\": \"n\", \"text\": \"b\"}"),
                     CZ_TASK_CLASSIFICATION);
    options.task = CZ_TASK_CAUSAL_LM;
    assert_int_equal(task_of("a.json", rows), CZ_TASK_CAUSAL_LM);
    assert_fails(
        load("a.json", "{\"completion\": \"a\"}\n{\"prompt\": \"b\", \"completion\": \"c\"}", &err),
        CZ_ERR_FORMAT, "line 2", "\"prompt\"");
}

static void a_doubt_names_the_flag_that_settles_it(void **state)
{
    (void)state;
    assert_fails(load("a.csv", "text,label\n,x\n,y\n", &err), CZ_ERR_FORMAT, "text in \"text\"",
                 "--text_columns");
    assert_fails(load("a.csv", "text,target,class\na,1,2\n", &err), CZ_ERR_CONFIG,
                 "--label_column");
    assert_fails(load("a.csv", "text1,text2,label,score\na,b,x,1\n", &err), CZ_ERR_CONFIG,
                 "--task");
    assert_fails(load("a.csv", "title,story,label\na,b,x\n", &err), CZ_ERR_FORMAT, "\"story\"",
                 "--text_columns");
    assert_fails(load("a.csv", "question,context,answer,label\na,b,c,x\n", &err), CZ_ERR_CONFIG,
                 "--text_columns question,context");
    options.task = CZ_TASK_CLASSIFICATION;
    assert_fails(load("a.csv", "text,stars\na,1\n", &err), CZ_ERR_FORMAT, "--label_column");
    assert_fails(load("a.txt", "abcdefgh", &err), CZ_ERR_CONFIG, "a.txt", "plain text");
    options.text_columns = "text,other";
    assert_fails(load("a.csv", "text,label\na,1\n", &err), CZ_ERR_CONFIG, "--text_columns",
                 "\"other\"");
    options.text_columns = "label";
    assert_fails(load("a.csv", "text,label\na,1\n", &err), CZ_ERR_CONFIG, "both the text");
}

static void a_pair_is_wrapped_as_the_tokenizer_does(void **state)
{
    (void)state;
    const char *const rows = "premise,hypothesis,label\na,b,x\ncdefgh,i,y\n";
    assert_string_equal(rows_of("a.csv", rows), "ab|cdefgi|");
    assert_string_equal(shown_types(), "00|000000|");
    assert_string_equal(shown_targets(), "--|------|");
    assert_contains(heard->text, "1 of 2 rows were truncated to 6 tokens");
    assert_contains(heard->text, "first on line 3; that leaves out 1");
    style = LIKE_BERT;
    options.n_types = 2;
    assert_string_equal(rows_of("a.csv", rows), "^a/b/|^cd/i/|");
    assert_string_equal(shown_types(), "00011|000011|");
    options.n_types = 1;
    options.text_columns = "hypothesis,premise";
    assert_string_equal(rows_of("a.csv", rows), "^b/a/|^i/cd/|");
    assert_string_equal(shown_types(), "00000|000000|");
    options.max_seq_length = 3;
    assert_fails(load("a.csv", rows, &err), CZ_ERR_CONFIG, "3 special tokens");
}

static void labels_are_numbered_in_sorted_order(void **state)
{
    (void)state;
    assert_string_equal(answers_of("a.csv", "text,label\na,yes\nb, no \nc,maybe\nd,no\n"),
                        "2 1 0 1 ");
    assert_string_equal(shown_labels(), "maybe no yes ");
    assert_contains(heard->text, "0 \"maybe\" (1), 1 \"no\" (2), 2 \"yes\" (1)");
    assert_string_equal(answers_of("a.csv", "text,label\na,10\nb,9\nc,-1\nd,9.0\n"), "2 1 0 1 ");
    assert_string_equal(shown_labels(), "-1 9 10 ");
    assert_string_equal(answers_of("a.csv", "text,label\na,007\nb,7\n"), "0 1 ");
    assert_string_equal(answers_of("a.json", "{\"text\": \"a\", \"label\": true}\n"
                                             "{\"text\": \"b\", \"label\": \"False\"}"),
                        "1 0 ");
    assert_string_equal(shown_labels(), "false true ");
    assert_fails(load("a.csv", "text,label\na,yes\nb,no\nc,Yes\n", &err), CZ_ERR_FORMAT,
                 "\"yes\" on line 2 and \"Yes\" on line 4 could be one label or two");
    assert_fails(load("a.csv", "text,label\na,0\nb,1\nc,2\nd,-1\n", &err), CZ_ERR_FORMAT,
                 "-1 could be a label");
}

static void a_label_is_the_same_in_any_normal_form(void **state)
{
    (void)state;
    const char *const rows = "text,label\na,cafe\u0301\nb,tea\nc,caf\u00e9\n";
    assert_string_equal(answers_of("a.csv", rows), "0 1 0 ");
    assert_string_equal(shown_labels(), "caf\u00e9 tea ");
    assert_fails(load("a.csv", "text,label\na,tea\nb,tea\u200b\n", &err), CZ_ERR_FORMAT,
                 "one label or two");
    options.labels_are_fixed = true;
    give_labels(2, (const char *[]){"tea", "CAFE\u0301"});
    assert_string_equal(answers_of("a.csv", rows), "1 0 1 ");
}

static double seconds_to_load(const char *path)
{
    const clock_t start = clock();
    assert_ok(load_path(path, &err));
    return (double)(clock() - start) / CLOCKS_PER_SEC;
}

static void a_models_labels_cost_no_time_by_their_square(void **state)
{
    (void)state;
    const size_t count = 30000;
    const char **names = scratch_alloc(count, sizeof *names);
    cz_string rows = {0};
    assert_ok(cz_string_format(&rows, &err, "input_ids,label\n"));
    for (size_t i = 0; i < count; i++) {
        names[i] = scratch_format("label_%zu", i);
        assert_ok(cz_string_format(&rows, &err, "[1],%s\n", names[i]));
    }
    const char *path = scratch_file("a.csv", rows.data);
    free(rows.data);
    const double seconds_without = seconds_to_load(path);
    give_labels(count, names);
    assert_true(seconds_to_load(path) < 10 * seconds_without + 0.5);
    assert_string_equal(loaded()->labels.names[2], "label_2");
}

static void the_models_labels_count_where_they_fit(void **state)
{
    (void)state;
    give_labels(3, (const char *[]){"POSITIVE", "NEUTRAL", "NEGATIVE"});
    assert_string_equal(answers_of("a.csv", "text,label\na,negative\nb,positive\n"), "2 0 ");
    assert_string_equal(shown_labels(), "POSITIVE NEUTRAL NEGATIVE ");
    assert_string_equal(answers_of("a.csv", "text,label\na,2\n"), "2 ");
    assert_string_equal(answers_of("a.csv", "text,label\na,3\nb,2\n"), "1 0 ");
    assert_string_equal(shown_labels(), "2 3 ");
    assert_string_equal(answers_of("a.csv", "text,label\na,positive\nb,odd\n"), "1 0 ");

    options.use = CZ_DATA_TO_EVALUATE;
    options.labels_are_fixed = true;
    assert_fails(load("a.csv", "text,label\na,positive\nb,odd\n", &err), CZ_ERR_FORMAT, "line 3",
                 "\"odd\"", "\"NEUTRAL\"");
    give_labels(3, (const char *[]){"1", "2", "3"});
    assert_string_equal(answers_of("a.csv", "text,label\na,1\nb,3\n"), "0 2 ");
    assert_fails(load("a.csv", "text,label\na,0\n", &err), CZ_ERR_FORMAT, "line 2", "\"0\"");
}

static void what_is_no_label_is_refused(void **state)
{
    (void)state;
    assert_fails(load("a.csv", "text,label\na,1\nb,3.8\n", &err), CZ_ERR_UNSUPPORTED, "line 3",
                 "regression");
    assert_fails(load("a.json", "{\"text\": \"a\", \"labels\": [1, 2]}", &err), CZ_ERR_UNSUPPORTED,
                 "one label a row");
    assert_fails(load("a.csv", "text,labels\na,\"['x', 'y']\"\n", &err), CZ_ERR_UNSUPPORTED,
                 "list");
    assert_fails(load("a.csv", scratch_format("text,target\na,x%300d\n", 1), &err), CZ_ERR_FORMAT,
                 "at most 256");
    assert_fails(load("a.csv", "text,label\na,x\nb,x\n", &err), CZ_ERR_FORMAT,
                 "only the label \"x\"");
}

static void a_row_to_predict_is_never_skipped(void **state)
{
    (void)state;
    const char *const rows = "text,label\na,no\n,yes\nc,\nd,-1\n";
    assert_string_equal(rows_of("a.csv", rows), "a|d|");
    assert_contains(heard->text, "1 of 4 rows had no text and were skipped, first on line 3");
    assert_contains(heard->text, "1 of 4 rows had no label and were skipped, first on line 4");
    assert_true(loaded()->has_answers);

    options.use = CZ_DATA_TO_PREDICT;
    options.task = CZ_TASK_CLASSIFICATION;
    options.labels_are_fixed = true;
    give_labels(2, (const char *[]){"no", "yes"});
    assert_string_equal(rows_of("a.csv", rows), "a|$|c|d|");
    assert_string_equal(shown_answers(), "0 1 nan nan ");
    assert_false(loaded()->has_answers);
    options.label_column = "label";
    assert_string_equal(answers_of("a.csv", "text\na\n"), "nan ");
    assert_string_equal(shown_labels(), "no yes ");
}

static void a_scored_pair_is_two_rows_of_a_batch(void **state)
{
    (void)state;
    style = LIKE_BERT;
    const char *const rows = "sentence1;sentence2;score\na;bcdefg;2,5\nh;;1\ni;j;-5\nk;l;\n";
    assert_fails(load("a.csv", rows, &err), CZ_ERR_FORMAT, "line 2", "2.5", "--score_max");
    options.score_max = 4;
    assert_fails(load("a.csv", rows, &err), CZ_ERR_FORMAT, "line 4", "[-4, 4]", "--score_max");
    options.score_max = 5;
    assert_string_equal(rows_of("a.csv", rows), "^a/|^bcde/|^i/|^j/|");
    assert_string_equal(shown_answers(), "0.5 -1 ");
    assert_int_equal(loaded()->max_row_tokens, 6);
    assert_contains(heard->text, "1 of 4 rows had no score and were skipped, first on line 5");
    const cz_batch *batch = whole_batch((cz_epoch){0});
    assert_int_not_equal(batch->row_seeds[0], batch->row_seeds[1]);
    assert_fails(load("a.csv", "text1,text2,score\na,b,high\n", &err), CZ_ERR_FORMAT, "\"high\"");
}

static void tokenized_examples_need_no_tokenizer(void **state)
{
    (void)state;
    options.n_types = 2;
    assert_string_equal(rows_of("a.json",
                                "{\"input_ids\": [1, 2, 0], \"token_type_ids\": [0, 1, 0], "
                                "\"attention_mask\": [1, 1, 0], \"label\": 1}\n"
                                "{\"input_ids\": [3], \"label\": 0}"),
                        "12|3|");
    assert_string_equal(shown_types(), "01|0|");
    assert_string_equal(shown_answers(), "1 0 ");
    assert_string_equal(rows_of("a.json", "{\"input_ids_a\": [1], \"input_ids_b\": [2, 3, 0], "
                                          "\"attention_mask_b\": [1, 1, 0], \"score\": 0.25}"),
                        "1|23|");
    assert_string_equal(shown_answers(), "0.25 ");
    assert_int_equal(n_tokenizer_calls, 0);
}

static uint64_t fingerprint_of(const char *name, const char *text)
{
    assert_ok(load(name, text, &err));
    return loaded()->fingerprint;
}

static void the_fingerprint_covers_answers_and_types(void **state)
{
    (void)state;
    const char *const rows = "text1,text2,label\na,b,x\nc,d,y\n";
    const uint64_t labelled = fingerprint_of("a.csv", rows);
    assert_int_equal(labelled,
                     fingerprint_of("a.tsv", "LABEL\ttext1\ttext2\r\nx\ta\tb\r\ny\tc\td"));
    assert_int_not_equal(labelled, fingerprint_of("a.csv", "text1,text2,label\na,b,y\nc,d,x\n"));
    const uint64_t scored = fingerprint_of("a.csv", "text1,text2,score\nab,c,1\n");
    assert_int_not_equal(scored, fingerprint_of("a.csv", "text1,text2,score\nab,c,0\n"));
    assert_int_not_equal(scored, fingerprint_of("a.csv", "text1,text2,score\na,bc,1\n"));
    style = LIKE_BERT;
    const uint64_t untyped = fingerprint_of("a.csv", rows);
    options.n_types = 2;
    assert_int_not_equal(untyped, fingerprint_of("a.csv", rows));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_columns_decide_the_task, start_loading),
        cmocka_unit_test_setup(a_key_that_only_the_first_row_lacks_is_not_ignored, start_loading),
        cmocka_unit_test_setup(a_doubt_names_the_flag_that_settles_it, start_loading),
        cmocka_unit_test_setup(a_pair_is_wrapped_as_the_tokenizer_does, start_loading),
        cmocka_unit_test_setup(labels_are_numbered_in_sorted_order, start_loading),
        cmocka_unit_test_setup(a_label_is_the_same_in_any_normal_form, start_loading),
        cmocka_unit_test_setup(a_models_labels_cost_no_time_by_their_square, start_loading),
        cmocka_unit_test_setup(the_models_labels_count_where_they_fit, start_loading),
        cmocka_unit_test_setup(what_is_no_label_is_refused, start_loading),
        cmocka_unit_test_setup(a_row_to_predict_is_never_skipped, start_loading),
        cmocka_unit_test_setup(a_scored_pair_is_two_rows_of_a_batch, start_loading),
        cmocka_unit_test_setup(tokenized_examples_need_no_tokenizer, start_loading),
        cmocka_unit_test_setup(the_fingerprint_covers_answers_and_types, start_loading),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
