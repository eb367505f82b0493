/* Instructions, prompts and chats, and the flags that say what is learnt of them. */
#include <string.h>

#include "tests/train/data/loading.h"

#define CHAT "{\"messages\": [" QUESTION "," ANSWER "]}"
#define PAIR "{\"prompt\": \"q\", \"completion\": \"a\"}"
#define EXCHANGE(question) "<user\n" question ">\n<assistant\na>\n|"
#define CHATML_WITH_SYSTEM                                                                         \
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"         \
    "{{ '<|im_start|>system\ns<|im_end|>\n' }}{% endif %}{{'<|im_start|>' + message['role'] + "    \
    "'\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}{% if add_generation_prompt %}"  \
    "{{ '<|im_start|>assistant\n' }}{% endif %}"

static void the_usual_instructions_go_through_the_template(void **state)
{
    (void)state;
    const char *const alpaca = "{\"instruction\": \"q\", \"output\": \"a\"}\n"
                               "{\"instruction\": \"q\", \"input\": \"i\", \"output\": \"a\"}\n"
                               "{\"instruction\": \"q\", \"input\": \"\", \"output\": null}\n"
                               "{\"instruction\": null, \"output\": \"\"}\n"
                               "{\"instruction\": null, \"output\": \"b\"}\n";
    assert_string_equal(learnt_of(alpaca), "a>|a>|");
    assert_string_equal(shown_tokens(), EXCHANGE("q") EXCHANGE("q\n\ni"));
    assert_contains(heard->text, "2 of 5 rows had no completion");
    assert_contains(heard->text, "1 of 5 rows had no text");
    assert_int_equal(loaded()->stop_id, TURN_END_ID);
    assert_string_equal(rows_of("a.csv", "instruction,context,response,category\nq,c,a,qa\n"),
                        EXCHANGE("q\n\nc"));
    assert_string_equal(rows_of("a.csv", "Question,Answer\nq,a\n"), EXCHANGE("q"));
    assert_string_equal(rows_of("a.csv", "system_prompt,question,response\ns,q,a\n"),
                        "<system\ns>\n" EXCHANGE("q"));

    options.apply_chat_template = CZ_UNWANTED;
    assert_string_equal(rows_of("a.jsonl", alpaca), "^q\n\na$|^q\n\ni\n\na$|");
    options.apply_chat_template = CZ_UNSAID;
    style = LIKE_GPT2;
    assert_string_equal(learnt_of(alpaca), "a$|a$|");
    assert_string_equal(shown_tokens(), "q\n\na$|q\n\ni\n\na$|");
    assert_int_equal(loaded()->stop_id, END_ID);
}

static void no_part_of_an_instruction_is_lost(void **state)
{
    (void)state;
    assert_fails(load("a.csv", "question,choices,answer\nq,x or y,1\n", &err), CZ_ERR_CONFIG,
                 "--prompt_column question,choices --completion_column answer");
    assert_fails(load("a.csv", "question,answer,response\nq,a,b\n", &err), CZ_ERR_CONFIG,
                 "--completion_column");
    assert_fails(load("a.csv", "instruction,input,context,output\nq,i,c,a\n", &err), CZ_ERR_CONFIG,
                 "\"context\" would be left out");
    assert_fails(load("a.jsonl", "{\"question\": \"q\", \"answer\": [\"a\"]}", &err), CZ_ERR_FORMAT,
                 "no text under \"answer\"");
}

static void a_number_is_learnt_as_it_is_spelt(void **state)
{
    (void)state;
    const char *const rows =
        "{\"question\": \"q\", \"answer\": 42}\n"
        "{\"x\": [{\"answer\": 1}], \"y\": \"\\\": {\", \"answer\" :\n 3.50 , \"question\": 7}\n"
        "{\"question\": \"q\", \"x\": NaN, \"y\": -Infinity, \"answer\": 12345678901234567891}\n"
        "{\"question\": \"q\", \"input\": 0, \"answer\": false}\n"
        "{\"question\": \"q\", \"answer\": NaN}\n";
    assert_string_equal(learnt_of(rows), "42>|3.50>|12345678901234567891>|false>|");
    options.apply_chat_template = CZ_UNWANTED;
    assert_string_equal(rows_of("a.jsonl", rows),
                        "^q\n\n42$|^7\n\n3.50$|^q\n\n12345678901234567891$|^q\n\n0\n\nfalse$|");
}

static void what_a_known_template_leaves_out_does_not_go_unsaid(void **state)
{
    (void)state;
#define ANSWER_WITH(more) "{\"messages\": [" QUESTION "," TURN("assistant", "a", ", " more) "]}"
    assert_string_equal(learnt_of(ANSWER_WITH("\"tool_calls\": \"[]\", \"thinking\": \"t\"")),
                        "a>|");
    assert_contains(heard->text, "leaves out \"thinking\"");
    assert_fails(load("a.jsonl", ANSWER_WITH("\"function_call\": {\"name\": \"f\"}"), &err),
                 CZ_ERR_UNSUPPORTED, "give it as \"tool_calls\"");
}

static void tools_beside_a_plain_prompt_get_one_warning(void **state)
{
    (void)state;
#define PAIR_WITH(tools) "{\"prompt\": \"q\", \"completion\": \"a\", \"tools\": " tools "}\n"
    assert_string_equal(learnt_of(PAIR_WITH("\"[]\"") PAIR_WITH("null")), "a$|a$|");
    assert_null(strstr(heard->text, "never sees"));
    assert_string_equal(learnt_of(PAIR_WITH("[]") PAIR_WITH("[{}]") PAIR_WITH("[{}]")),
                        "a$|a$|a$|");
    assert_contains(heard->text, "never sees \"tools\"");
    assert_null(strstr(strstr(heard->text, "never sees") + 1, "never sees"));
}

static void a_null_content_costs_only_its_chat(void **state)
{
    (void)state;
#define MUTE(role) "{\"role\": \"" role "\", \"content\": null}"
    const char *const rows[] = {
        "{\"messages\": [" QUESTION "," MUTE("assistant") "]}",
        "{\"messages\": [" MUTE("user") "," ANSWER "]}",
        "{\"messages\": [" MUTE("system") "," QUESTION "," ANSWER "]}",
        "{\"messages\": [" QUESTION ", {\"from\": \"gpt\", \"value\": null}]}",
    };
    const char *file = scratch_format("%s\n%s\n%s\n%s\n", rows[0], rows[1], rows[2], rows[3]);
    assert_string_equal(rows_of("a.jsonl", file), EXCHANGE("q"));
    assert_contains(heard->text, "2 of 4 rows had no completion");
    assert_contains(heard->text, "1 of 4 rows had no text");
    const char *pair = "{\"prompt\": [" QUESTION "], \"completion\": [" MUTE("assistant") "]}";
    assert_fails(load("a.jsonl", pair, &err), CZ_ERR_FORMAT, "no completion or assistant's turn");
    const char *call = "{\"role\": \"assistant\", \"content\": null, \"function_call\": \"f\"}";
    assert_fails(load("a.jsonl", scratch_format("{\"messages\": [%s]}", call), &err),
                 CZ_ERR_UNSUPPORTED, "line 1", "give it as \"tool_calls\"");
}

static void flags_name_any_other_columns(void **state)
{
    (void)state;
    const char *const rows = "ask,more,say,label\nq,m,a,1\n";
    options.prompt_column = "ask";
    assert_fails(load("a.csv", rows, &err), CZ_ERR_CONFIG, "give both");
    options.completion_column = "say";
    assert_string_equal(rows_of("a.csv", rows), EXCHANGE("q"));
    options.prompt_column = "ask,more";
    assert_string_equal(rows_of("a.csv", rows), EXCHANGE("q\n\nm"));
    assert_fails(load("a.csv", "ask,say\nq,a\n", &err), CZ_ERR_CONFIG, "--prompt_column names");
    assert_fails(load("a.txt", "text", &err), CZ_ERR_CONFIG, "--prompt_column needs rows");
    options.for_encoder = true;
    assert_fails(load("a.csv", rows, &err), CZ_ERR_CONFIG, "is for causal-lm");
}

static void a_prompt_goes_through_the_template_if_asked(void **state)
{
    (void)state;
    assert_string_equal(rows_of("a.jsonl", PAIR), "^qa$|");
    assert_contains(heard->text, "--apply_chat_template would");
    options.apply_chat_template = CZ_WANTED;
    assert_string_equal(rows_of("a.jsonl", PAIR), EXCHANGE("q"));
    assert_fails(load("a.csv", "text\na\n", &err), CZ_ERR_CONFIG, "finds no prompt");
    style = LIKE_GPT2;
    assert_fails(load("a.jsonl", PAIR, &err), CZ_ERR_CONFIG, "--chat_template_path");
    options.chat_template = CHATML_WITH_SYSTEM;
    assert_string_equal(rows_of("a.jsonl", PAIR), "<system\ns>\n" EXCHANGE("q"));
}

static void the_two_flags_choose_what_is_learnt(void **state)
{
    (void)state;
    const char *const rows =
        "{\"prompt\": [" QUESTION
        "," TURN("assistant", "x", "") "," QUESTION "], \"completion\": [" ANSWER "," QUESTION "]}";
    options.chat_template = CHATML_WITH_SYSTEM;
    assert_string_equal(learnt_of(rows), "a>|");
    options.completion_only_loss = CZ_UNWANTED;
    assert_string_equal(learnt_of(rows), "x>a>|");
    assert_string_equal(learnt_of(PAIR), "qa$|");
    assert_string_equal(learnt_of("{\"input_ids\": [1, 2, 3], \"completion_mask\": [0, 0, 1]}"),
                        "23|");
    options.assistant_only_loss = CZ_UNWANTED;
    const char *learnt = learnt_of(rows);
    assert_string_equal(learnt, shown_tokens() + 1);
    assert_int_equal(loaded()->stop_id, TURN_END_ID);

    options.completion_only_loss = CZ_UNSAID;
    assert_string_equal(learnt_of(rows), "a>\n<user\nq>\n|");
    assert_string_equal(learnt_of(CHAT), "system\ns>\n" EXCHANGE("q"));
    assert_string_equal(
        learnt_of("{\"messages\": [" TURN("user", "q", ", \"weight\": 0") "," ANSWER "]}"),
        "system\ns>\n<assistant\na>\n|");
}

static void a_part_that_the_rows_lack_is_refused(void **state)
{
    (void)state;
    options.assistant_only_loss = CZ_WANTED;
    assert_string_equal(learnt_of(CHAT), "a>|");
    assert_string_equal(learnt_of("{\"input_ids\": [1, 2, 3], \"labels\": [1, -100, 3]}"), "3|");
    assert_fails(load("a.jsonl", PAIR, &err), CZ_ERR_CONFIG, "--apply_chat_template");
    assert_fails(load("a.txt", "text", &err), CZ_ERR_CONFIG, "needs chats");
    assert_fails(load("a.jsonl", "{\"input_ids\": [1, 2]}", &err), CZ_ERR_CONFIG,
                 "assistant_masks");
    options.assistant_only_loss = CZ_UNWANTED;
    options.completion_only_loss = CZ_WANTED;
    assert_string_equal(learnt_of(PAIR), "a$|");
    assert_fails(load("a.jsonl", CHAT, &err), CZ_ERR_CONFIG, "--completion_only_loss");
}

static void the_first_row_is_shown_with_what_is_learnt(void **state)
{
    (void)state;
    assert_ok(load("a.jsonl", CHAT, &err));
    assert_contains(heard->text, "is \"<|im_start|>user\\nq<|im_end|>\\n<|im_start|>assistant\\n"
                                 "[[a<|im_end|>]]\\n\"\n");
    assert_ok(load("a.jsonl", "{\"input_ids\": [97, 27, 99], \"labels\": [97, -100, 99]}", &err));
    assert_contains(heard->text, "is \"a\\x1b[[c]]\"\n");
    assert_ok(load("a.csv", scratch_format("prompt,completion\nq%070dz,a\n", 0), &err));
    assert_contains(heard->text, "0 ... 00000000000z[[a<|endoftext|>]]\"\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_usual_instructions_go_through_the_template, start_chatting),
        cmocka_unit_test_setup(no_part_of_an_instruction_is_lost, start_chatting),
        cmocka_unit_test_setup(a_number_is_learnt_as_it_is_spelt, start_chatting),
        cmocka_unit_test_setup(what_a_known_template_leaves_out_does_not_go_unsaid, start_chatting),
        cmocka_unit_test_setup(tools_beside_a_plain_prompt_get_one_warning, start_chatting),
        cmocka_unit_test_setup(a_null_content_costs_only_its_chat, start_chatting),
        cmocka_unit_test_setup(flags_name_any_other_columns, start_chatting),
        cmocka_unit_test_setup(a_prompt_goes_through_the_template_if_asked, start_chatting),
        cmocka_unit_test_setup(the_two_flags_choose_what_is_learnt, start_chatting),
        cmocka_unit_test_setup(a_part_that_the_rows_lack_is_refused, start_chatting),
        cmocka_unit_test_setup(the_first_row_is_shown_with_what_is_learnt, start_chatting),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
