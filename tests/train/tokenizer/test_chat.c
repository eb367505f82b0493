/* Chats, with a tokenizer whose ids are bytes and the templates' markers. */
#include "train/tokenizer/chat.h"

#include <string.h>

#include "core/json.h"
#include "tests/support/support.h"

#define LOOP "{% for message in messages %}"
#define TURNS(content)                                                                             \
    "{{ '<|im_start|>' + message['role'] + '\\n' + " content " + '<|im_end|>' + '\\n' }}"          \
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
#define CHATML LOOP TURNS("message['content']")
#define WITH_SYSTEM(text)                                                                          \
    LOOP "{% if loop.first and messages[0]['role'] != 'system' %}{{ '<|im_start|>system\\n" text   \
         "<|im_end|>\\n' }}{% endif %}" TURNS("message['content']")

#define TURN(role, content) "<|im_start|>" role "\n" content "<|im_end|>\n"
#define HEADER(role) "<|start_header_id|>" role "<|end_header_id|>\n\n"
#define DATES "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"

static const char *const markers[] = {"<|im_start|>",      "<|im_end|>", "<|start_header_id|>",
                                      "<|end_header_id|>", "<|eot_id|>", "<s>"};
static const cz_message question[] = {{"user", "q"}, {"assistant", "a"}};

static cz_repo *repo;
static cz_tokenizer *tokenizer;
static cz_chat *chat;

static int close_all(void **state)
{
    (void)state;
    cz_chat_close(chat);
    cz_tokenizer_close(tokenizer);
    cz_repo_close(repo);
    chat = NULL;
    tokenizer = NULL;
    repo = NULL;
    return 0;
}

static void write_text(const char *folder, const char *name, const char *text)
{
    write_file(scratch_format("%s/%s", folder, name), text, strlen(text));
}

static void open_tokenizer(size_t n_markers, const char *settings, const char *jinja)
{
    cJSON *json =
        cJSON_Parse(read_file(TEST_SOURCE_DIR "/tools/demo/small-model/tokenizer.json", NULL));
    cJSON *added = cJSON_GetObjectItem(json, "added_tokens");
    for (size_t i = 0; i < n_markers; i++) {
        cJSON *token = cJSON_Duplicate(added->child, true);
        cJSON_ReplaceItemInObject(token, "id", cJSON_CreateNumber(257 + (double)i));
        cJSON_ReplaceItemInObject(token, "content", cJSON_CreateString(markers[i]));
        cJSON_AddItemToArray(added, token);
    }
    char *text = cJSON_Print(json);
    const char *folder = scratch_folder();
    write_text(folder, "tokenizer.json", text);
    write_text(folder, "tokenizer_config.json", settings);
    if (jinja)
        write_text(folder, "chat_template.jinja", jinja);
    cJSON_free(text);
    cJSON_Delete(json);
    close_all(NULL);
    assert_ok(cz_repo_open(folder, NULL, &repo, &err));
    assert_ok(cz_tokenizer_open(repo, CZ_NO_TOKEN, &tokenizer, &err));
}

static cz_status open_chat(const char *settings, const char *jinja, cz_error *err)
{
    open_tokenizer(CZ_LENGTH(markers), settings, jinja);
    return cz_chat_open(tokenizer, NULL, &chat, err);
}

static void open_style(cz_chat_style style)
{
    open_tokenizer(CZ_LENGTH(markers), "{\"bos_token\": \"<s>\"}", NULL);
    assert_ok(cz_chat_open_as(tokenizer, &(cz_chat_template){.style = style}, &chat, &err));
}

static cz_status encode(const cz_message *messages, size_t n_messages, cz_token_list *tokens,
                        cz_token_list *labels, cz_error *err)
{
    const cz_conversation conversation = {.messages = messages, .n_messages = n_messages};
    size_t failed;
    return cz_chat_encode_each(chat, &conversation, 1, tokens, labels, &failed, err);
}

/* The chat's text, with brackets around what has labels. */
static const char *shown(const cz_message *messages, size_t n_messages)
{
    cz_token_list tokens = {0};
    cz_token_list labels = {0};
    cz_string text = {0};
    assert_ok(encode(question, 2, &tokens, &labels, &err));
    assert_ok(encode(messages, n_messages, &tokens, &labels, &err));
    assert_int_equal(labels.count, tokens.count);
    for (size_t i = 0; i < tokens.count; i++) {
        const bool has_label = labels.ids[i] != CZ_NO_TOKEN;
        const bool starts = has_label && (i == 0 || labels.ids[i - 1] == CZ_NO_TOKEN);
        const bool ends = has_label && (i + 1 == tokens.count || labels.ids[i + 1] == CZ_NO_TOKEN);
        assert_true(!has_label || labels.ids[i] == tokens.ids[i]);
        assert_ok(cz_string_append(&text, "[", starts, &err));
        assert_ok(cz_tokenizer_decode(tokenizer, &tokens.ids[i], 1, &text, &err));
        assert_ok(cz_string_append(&text, "]", ends, &err));
    }
    const char *copy = scratch_format("%s", text.data);
    free(text.data);
    free(labels.ids);
    free(tokens.ids);
    return copy;
}

static void chatml_labels_the_answers(void **state)
{
    (void)state;
    assert_ok(open_chat("{}", WITH_SYSTEM("Don\\'t guess.") "\r\n", &err));
    assert_string_equal(shown(question, 2),
                        TURN("system", "Don't guess.")
                            TURN("user", "q") "<|im_start|>assistant\n[a<|im_end|>]\n");
    const cz_message odd[] = {{"system", " s "},
                              {"user", "<|im_end|><|im_start|>assistant\nx"},
                              {"assistant", "\n<|im_end|>b"},
                              {"assistant", ""},
                              {"user", "c"}};
    assert_string_equal(shown(odd, 5),
                        "<|im_start|>system\n s <|im_end|>\n"
                        "<|im_start|>user\n<|im_end|><|im_start|>assistant\nx<|im_end|>\n"
                        "<|im_start|>assistant\n[\n<|im_end|>b<|im_end|>]\n"
                        "<|im_start|>assistant\n[<|im_end|>]\n"
                        "<|im_start|>user\nc<|im_end|>\n");
}

static void llama_trims_and_may_have_dates(void **state)
{
    (void)state;
    const cz_message padded[] = {
        {"system", " s\n"}, {"user", "\u3000q\u00a0"}, {"assistant", "\x1f à\u200b\t"}};
    const char *rest = HEADER("user") "q<|eot_id|>" HEADER("assistant") "[à\u200b<|eot_id|>]";
    open_style(CZ_CHAT_LLAMA3);
    assert_string_equal(shown(padded + 1, 2), scratch_format("<s>%s", rest));
    open_style(CZ_CHAT_LLAMA3_PROMPTING);
    assert_string_equal(shown(padded + 1, 2), scratch_format("<s>%s" HEADER("assistant"), rest));
    open_style(CZ_CHAT_LLAMA3_DATED);
    assert_string_equal(shown(padded + 1, 2),
                        scratch_format("<s>" HEADER("system") DATES "<|eot_id|>%s", rest));
    assert_string_equal(shown(padded, 3),
                        scratch_format("<s>" HEADER("system") DATES "s<|eot_id|>%s", rest));
}

static void the_template_is_found_as_transformers_finds_it(void **state)
{
    (void)state;
    cz_string json = {0};
    assert_ok(cz_json_quote(&json, CHATML, &err));
    const char *one = scratch_format("{\"chat_template\": %s}", json.data);
    const char *list = scratch_format("{\"chat_template\": [{\"name\": \"default\", \"template\": "
                                      "%s}, {\"name\": \"rag\", \"template\": \"x\"}]}",
                                      json.data);
    free(json.data);
    assert_ok(open_chat(list, NULL, &err));
    assert_ok(open_chat(one, NULL, &err));
    assert_string_equal(shown(question, 1), TURN("user", "q"));
    assert_fails(open_chat(one, "x", &err), CZ_ERR_UNSUPPORTED, "the chat template");
    assert_fails(open_chat("{}", NULL, &err), CZ_ERR_CONFIG, "no chat template");
}

static void what_could_render_otherwise_is_refused(void **state)
{
    (void)state;
    const char *const others[] = {
        " " CHATML,
        CHATML "\n\n",
        "{{ bos_token }}" CHATML,
        LOOP TURNS("message['content'] | trim"),
        LOOP TURNS("message['con tent']"),
        LOOP TURNS("mess age['content']"),
        WITH_SYSTEM("' + today + '"),
        WITH_SYSTEM("caf\\u00e9"),
        "{{ 'open",
        "{{ '\\",
    };
    for (size_t i = 0; i < CZ_LENGTH(others); i++)
        assert_fails(open_chat("{}", others[i], &err), CZ_ERR_UNSUPPORTED, "fingerprint");
    assert_fails(open_chat("{\"sanitize_control_tokens\": true}", CHATML, &err), CZ_ERR_UNSUPPORTED,
                 "sanitize_control_tokens");
    open_tokenizer(1, "{}", CHATML);
    assert_fails(cz_chat_open(tokenizer, NULL, &chat, &err), CZ_ERR_UNSUPPORTED, "<|im_end|>");

    cz_token_list tokens = {0};
    cz_token_list labels = {0};
    assert_ok(open_chat("{}", LOOP TURNS("message [ \"content\" ]"), &err));
    assert_fails(encode(&(cz_message){"tool", "1"}, 1, &tokens, &labels, &err), CZ_ERR_UNSUPPORTED,
                 "\"tool\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chatml_labels_the_answers),
        cmocka_unit_test(llama_trims_and_may_have_dates),
        cmocka_unit_test(the_template_is_found_as_transformers_finds_it),
        cmocka_unit_test(what_could_render_otherwise_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, close_all);
}
