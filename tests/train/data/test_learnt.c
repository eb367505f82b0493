/* What a file says is to be learnt, and columns that would be lost. */
#include <string.h>

#include "tests/train/data/loading.h"

static const char *chat_with(const char *marks)
{
    return scratch_format("{\"messages\": [" QUESTION
                          "," TURN("assistant", "x", ", %s") "," QUESTION "," ANSWER "]}",
                          marks);
}

static void a_mark_says_whether_a_turn_is_learnt(void **state)
{
    (void)state;
    const char *const unlearnt[] = {
        "\"weight\": 0",   "\"loss_weight\": 0.0", "\"train\": false",  "\"training\": 0",
        "\"loss\": false", "\"masked\": true",     "\"Weight\": \"0\"", "\"loss_mask\": 0",
        "\"mask\": true",  "\"trainable\": false"};
    for (size_t i = 0; i < CZ_LENGTH(unlearnt); i++) {
        assert_string_equal(learnt_of(chat_with(unlearnt[i])), "a>|");
        assert_contains(shown_tokens(), "assistant\nx>");
    }
    assert_string_equal(learnt_of(chat_with("\"weight\": 1, \"train\": null")), "x>a>|");
    assert_string_equal(
        learnt_of("{\"messages\": [" TURN("user", "q", ", \"train\": true") "," ANSWER "]}"),
        "q>a>|");
    assert_fails(load("a.jsonl", chat_with("\"weight\": 0.5"), &err), CZ_ERR_UNSUPPORTED, "line 1",
                 "messages[1]", "neither 0 nor 1");
    assert_fails(load("a.jsonl", chat_with("\"weight\": 1, \"train\": false"), &err), CZ_ERR_FORMAT,
                 "disagree");
    assert_fails(load("a.jsonl", chat_with("\"train_detail\": [{}]"), &err), CZ_ERR_UNSUPPORTED,
                 "parts of a turn");
}

static void a_mark_says_whether_a_row_is_learnt(void **state)
{
    (void)state;
    const char *const rows = "prompt,completion,weight,train\nq,a,1,\nq,b,0,\nq,c,,False\n";
    assert_string_equal(rows_of("a.csv", rows), "qa$|");
    assert_contains(heard->text, "2 of 3 rows were marked as not to be learnt");
    assert_fails(load("a.csv", "text,label,sample_weight\na,x,2\n", &err), CZ_ERR_UNSUPPORTED,
                 "line 2", "\"sample_weight\"");
    assert_fails(load("a.csv", "text,weight\na,0\n", &err), CZ_ERR_FORMAT, "every row");
    options.use = CZ_DATA_TO_EVALUATE;
    assert_string_equal(rows_of("a.csv", rows), "qa$|qc$|");
    options.use = CZ_DATA_TO_PREDICT;
    assert_string_equal(rows_of("a.csv", rows), "qa$|qb$|qc$|");
    options.use = CZ_DATA_TO_TRAIN;
    options.label_column = "weight";
    assert_string_equal(rows_of("a.csv", "text,weight\na,0\nb,5\n"), "a|b|");
}

static void a_system_column_is_the_first_message(void **state)
{
    (void)state;
    const char *const rows =
        "{\"messages\": [" QUESTION "," ANSWER "], \"system\": \"\"}\n"
        "{\"messages\": [" QUESTION "," ANSWER "], \"system\": \"s\"}\n"
        "{\"messages\": [" TURN("system", "s", "") "," ANSWER "], \"system_prompt\": \"s\"}\n";
    assert_string_equal(learnt_of(rows), "a>|a>|a>|");
    assert_string_equal(shown_tokens(), "<user\nq>\n<assistant\na>\n|"
                                        "<system\ns>\n<user\nq>\n<assistant\na>\n|"
                                        "<system\ns>\n<assistant\na>\n|");
    assert_fails(
        load("a.jsonl", "{\"messages\": [" TURN("system", "s", "") "], \"system\": \"t\"}", &err),
        CZ_ERR_FORMAT, "other system message");
    assert_fails(load("a.csv", "system,prompt,completion\ns,q,a\n", &err), CZ_ERR_FORMAT,
                 "\"system\"", "\"messages\"");
}

static const char *tokens_with(const char *keys)
{
    return scratch_format("{\"input_ids\": [1, 2, 3, 4, 5, 6, 7, 8], %s}", keys);
}

static void a_token_is_learnt_where_all_masks_agree(void **state)
{
    (void)state;
    options.max_positions = 8;
    const char *const completion = "\"completion_mask\": [0, 0, 0, 1, 1, 1, 1, 1]";
    const char *const assistant = "\"assistant_masks\": [0, 1, 1, 1, 0, 1, 1, 1]";
    const char *const labels = "\"labels\": [1, 2, 3, 4, 5, -100, 9, 8]";
    assert_string_equal(learnt_of(tokens_with(completion)), "45678|");
    assert_string_equal(learnt_of(tokens_with(assistant)), "234678|");
    assert_string_equal(
        learnt_of(tokens_with(scratch_format("%s, %s, %s", completion, assistant, labels))),
        "498|");
    assert_fails(load("a.jsonl", tokens_with("\"loss_mask\": [1]"), &err), CZ_ERR_FORMAT,
                 "one for each token");
    assert_fails(load("a.jsonl", tokens_with("\"shift_labels\": [1]"), &err), CZ_ERR_UNSUPPORTED,
                 "\"labels\"");
    options.task = CZ_TASK_MASKED_LM;
    assert_fails(load("a.jsonl", tokens_with(completion), &err), CZ_ERR_UNSUPPORTED,
                 "\"completion_mask\"");
}

static void the_sequences_of_a_pack_are_rows_of_their_own(void **state)
{
    (void)state;
    const char *const pack = tokens_with("\"seq_lengths\": [3, 5]");
    assert_string_equal(rows_of("a.jsonl", pack), "123|45678|");
    assert_string_equal(shown_targets(), "23-|5678-|");
    assert_string_equal(
        rows_of("a.jsonl", tokens_with("\"position_ids\": [0, 1, 0, 0, 1, 2, 3, 4]")),
        "12|3|45678|");
    assert_string_equal(learnt_of(tokens_with("\"seq_lengths\": [3, 3], "
                                              "\"attention_mask\": [0, 1, 1, 1, 1, 1, 1, 0], "
                                              "\"completion_mask\": [1, 0, 0, 1, 1, 1, 0, 1]")),
                        "4|6|");
    assert_fails(load("a.jsonl", tokens_with("\"seq_lengths\": [3, 4]"), &err), CZ_ERR_FORMAT,
                 "add up to 7");
    assert_fails(load("a.jsonl", tokens_with("\"position_ids\": [0, 1, 5, 6, 0, 1, 2, 3]"), &err),
                 CZ_ERR_UNSUPPORTED, "position_ids[2]");
    assert_fails(load("a.jsonl", tokens_with("\"seq_lengths\": [3, 5], \"label\": 1"), &err),
                 CZ_ERR_UNSUPPORTED, "one label");
    options.max_seq_length = 4;
    assert_string_equal(rows_of("a.jsonl", pack), "123|4567|");
    options.max_rows = 1;
    assert_string_equal(rows_of("a.jsonl", pack), "123|");
}

static void columns_are_judged_by_many_rows(void **state)
{
    (void)state;
    options.packing = false;
    assert_fails(load("a.csv", "user,review,label\nann,10,x\nbob,bad,y\n", &err), CZ_ERR_FORMAT,
                 "--text_columns");
    assert_fails(
        load("a.json", "{\"ask\": \"a\", \"say\": null}\n{\"ask\": \"b\", \"say\": \"c\"}", &err),
        CZ_ERR_FORMAT, "--prompt_column");
    assert_fails(load("a.json", "{\"ask\": \"a\"}\n{\"ask\": \"b\", \"say\": \"c\"}", &err),
                 CZ_ERR_CONFIG, "line 2", "\"say\" holds text");
    assert_string_equal(rows_of("a.csv", "year,poem\n,42\n1999,p\nN/A,q\n"), "42$|p$|q$|");

    cz_string rows = {0};
    for (size_t i = 0; i <= 1500; i++)
        assert_ok(cz_string_format(&rows, &err, "%s\n",
                                   i == 0     ? "ask,say"
                                   : i < 1500 ? "q,1"
                                              : "q,a"));
    const char *path = scratch_file("a.csv", rows.data);
    free(rows.data);
    assert_fails(load_path(path, &err), CZ_ERR_CONFIG, "line 1501", "\"say\" holds text");
}

static void an_answer_is_not_left_out_unasked(void **state)
{
    (void)state;
    options.packing = false;
    assert_fails(load("a.csv", "problem,answer\nq,42\n", &err), CZ_ERR_CONFIG,
                 "--text_columns problem,answer");
    assert_fails(load("a.csv", "text,output\nq,\nq,a\n", &err), CZ_ERR_CONFIG, "line 3",
                 "--text_columns text,output");
    assert_fails(load("a.csv", "prompt,input,response\nq,i,a\n", &err), CZ_ERR_CONFIG,
                 "\"input\" would be left out");
    assert_fails(load("a.csv", "text,sentiment\nq,good\n", &err), CZ_ERR_CONFIG,
                 "--label_column sentiment");
    assert_fails(load("a.csv", "text,answer\nA) x B) y,B\n", &err), CZ_ERR_CONFIG,
                 "--text_columns text,answer");
    assert_fails(load("a.jsonl", "{\"text\": \"ab\", \"completion_mask\": [0, 1]}", &err),
                 CZ_ERR_UNSUPPORTED, "\"completion_mask\" marks tokens");
    const char *targets = "input,target\n";
    for (int i = 0; i < 30; i++)
        targets = scratch_format("%sq,answer %d\n", targets, i);
    assert_fails(load("a.csv", targets, &err), CZ_ERR_CONFIG, "most rows have a \"target\"");
    assert_string_equal(rows_of("a.csv", "instruction,output,text\nq,a,q:a\n"), "^q:a$|");
    assert_fails(
        load("a.jsonl", "{\"messages\": [" ANSWER "," QUESTION "], \"answer\": \"b\"}", &err),
        CZ_ERR_FORMAT, "\"answer\" would not be learnt");
    assert_string_equal(learnt_of("{\"messages\": [" QUESTION "," ANSWER "], \"answer\": 4}"),
                        "a>|");

    options.text_column = "text";
    assert_string_equal(rows_of("a.csv", "text,answer\nq,a\n"), "^q$|");
    options.task = CZ_TASK_CAUSAL_LM;
    options.label_column = "answer";
    assert_fails(load("a.csv", "text,answer\nq,a\n", &err), CZ_ERR_CONFIG, "learns no label");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_mark_says_whether_a_turn_is_learnt, start_chatting),
        cmocka_unit_test_setup(a_mark_says_whether_a_row_is_learnt, start_loading),
        cmocka_unit_test_setup(a_system_column_is_the_first_message, start_chatting),
        cmocka_unit_test_setup(a_token_is_learnt_where_all_masks_agree, start_loading),
        cmocka_unit_test_setup(the_sequences_of_a_pack_are_rows_of_their_own, start_loading),
        cmocka_unit_test_setup(columns_are_judged_by_many_rows, start_loading),
        cmocka_unit_test_setup(an_answer_is_not_left_out_unasked, start_chatting),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
