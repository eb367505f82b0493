#include "train/tokenizer/chat.h"

#include <inttypes.h>
#include <string.h>

#include "core/files.h"
#include "core/json.h"
#include "core/memory.h"
#include "core/numbers.h"

#define MAX_TEMPLATE_NBYTES CZ_MIB
#define MAX_SETTINGS_NBYTES (64 * CZ_MIB)

/* Llama 3.2's template asks the clock where it can. A run that is resumed on another day must see
 * the same rows, so czero uses the template's default date, which Llama 3.1 always uses. */
#define DATES "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"

/* A turn is: start, role, after_role, content, end, after_end. */
typedef struct turn_form {
    const char *start;
    const char *after_role;
    const char *end;
    const char *after_end;
} turn_form;

static const turn_form chatml_form = {"<|im_start|>", "\n", "<|im_end|>", "\n"};
static const turn_form llama_form = {"<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>",
                                     ""};

static const char *const roles[] = {"system", "user", "assistant"};

struct cz_chat {
    cz_tokenizer *tokenizer;
    cz_chat_style style;
    const turn_form *form;
    char *default_system;
    int32_t start_id;
    int32_t end_id;
    cz_token_list headers[CZ_LENGTH(roles)]; /* What comes before the content of a turn. */
};

static cz_status find_marker(const cz_chat *chat, const char *marker, int32_t *id, cz_error *err)
{
    cz_token_list tokens = {0};
    const cz_status status =
        cz_tokenizer_encode(chat->tokenizer, marker, strlen(marker), &tokens, err);
    *id = tokens.count == 1 ? tokens.ids[0] : CZ_NO_TOKEN;
    free(tokens.ids);
    CZ_TRY(status);
    if (*id != CZ_NO_TOKEN)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_UNSUPPORTED, "a chat template whose %s is no token", marker);
}

static cz_status add_header(const cz_chat *chat, const char *role, cz_string *text, cz_error *err)
{
    return cz_string_format(text, err, "%s%s%s", chat->form->start, role, chat->form->after_role);
}

static cz_status prepare(cz_chat *chat, const cz_chat_template *known, cz_error *err)
{
    chat->style = known->style;
    chat->form = known->style == CZ_CHAT_CHATML ? &chatml_form : &llama_form;
    if (known->default_system)
        CZ_TRY(cz_format(&chat->default_system, err, "%s", known->default_system));
    CZ_TRY(find_marker(chat, chat->form->start, &chat->start_id, err));
    CZ_TRY(find_marker(chat, chat->form->end, &chat->end_id, err));
    if (chat->form == &llama_form && cz_tokenizer_begin_id(chat->tokenizer) == CZ_NO_TOKEN)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the chat template starts with bos_token, but the tokenizer has none; name "
                       "it in tokenizer_config.json");
    cz_string text = {0};
    cz_status status = CZ_OK;
    for (size_t i = 0; i < CZ_LENGTH(roles) && status == CZ_OK; i++) {
        text.length = 0;
        status = add_header(chat, roles[i], &text, err);
        if (status == CZ_OK)
            status = cz_tokenizer_encode(chat->tokenizer, text.data, text.length, &chat->headers[i],
                                         err);
    }
    free(text.data);
    return status;
}

cz_status cz_chat_open_as(cz_tokenizer *tokenizer, const cz_chat_template *known, cz_chat **out,
                          cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, 1, err));
    (*out)->tokenizer = tokenizer;
    const cz_status status = prepare(*out, known, err);
    if (status != CZ_OK) {
        cz_chat_close(*out);
        *out = NULL;
    }
    return status;
}

/* The settings hold one template, or a list of them by name. */
static const char *template_in(const cJSON *settings)
{
    const cJSON *value = cz_json_get(settings, "chat_template");
    if (!value || !cJSON_IsArray(value))
        return cJSON_GetStringValue(value);
    const char *jinja = NULL;
    for (const cJSON *entry = value->child; entry; entry = entry->next) {
        const char *name = cJSON_GetStringValue(cz_json_get(entry, "name"));
        if (name && strcmp(name, "default") == 0)
            jinja = cJSON_GetStringValue(cz_json_get(entry, "template"));
    }
    return jinja;
}

/* As Python reads a file that Git has checked out for Windows. */
static void drop_returns(cz_string *text)
{
    char *out = text->data;
    for (const char *in = text->data; *in; in++) {
        if (in[0] != '\r' || in[1] != '\n')
            *out++ = *in;
    }
    *out = '\0';
    text->length = (size_t)(out - text->data);
}

cz_status cz_chat_read_template(const char *path, cz_string *jinja, cz_error *err)
{
    CZ_TRY(cz_read_text(cz_system_fs(), path, MAX_TEMPLATE_NBYTES, jinja, err));
    drop_returns(jinja);
    return CZ_OK;
}

static cz_status load_settings(cz_repo *repo, cJSON **out, cz_error *err)
{
    const char *path;
    *out = NULL;
    CZ_TRY(cz_repo_find(repo, "tokenizer_config.json", &path, err));
    return path ? cz_json_load_masked(cz_system_fs(), path, MAX_SETTINGS_NBYTES, out, err) : CZ_OK;
}

cz_status cz_chat_find_template(cz_repo *repo, cz_string *jinja, cz_error *err)
{
    const char *path;
    cJSON *settings;
    CZ_TRY(cz_repo_find(repo, CZ_CHAT_TEMPLATE_FILE, &path, err));
    if (path)
        return cz_chat_read_template(path, jinja, err);
    CZ_TRY(load_settings(repo, &settings, err));
    const char *text = template_in(settings);
    const cz_status status = text ? cz_string_format(jinja, err, "%s", text) : CZ_OK;
    cJSON_Delete(settings);
    return status;
}

static cz_status recognize(const char *jinja, const cJSON *settings, cz_chat_template *out,
                           cz_error *err)
{
    if (!jinja)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "the tokenizer has no chat template; take the model's Instruct version, or "
                       "a template with --chat_template_path, or give rows of \"prompt\" and "
                       "\"completion\"");
    if (cJSON_IsTrue(cz_json_get(settings, "sanitize_control_tokens")))
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "a chat under sanitize_control_tokens");
    CZ_TRY(cz_chat_recognize(jinja, out, err));
    if (out->style != CZ_CHAT_UNKNOWN)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_UNSUPPORTED, "the chat template (fingerprint %016" PRIx64 ")",
                   out->fingerprint);
}

cz_status cz_chat_open(cz_tokenizer *tokenizer, const char *jinja, cz_chat **out, cz_error *err)
{
    cz_repo *repo = cz_tokenizer_repo(tokenizer);
    cJSON *settings;
    cz_string own = {0};
    cz_chat_template known = {0};
    cz_status status;

    *out = NULL;
    CZ_TRY(load_settings(repo, &settings, err));
    if (!jinja)
        CZ_TRY_CLEANUP(cz_chat_find_template(repo, &own, err));
    status = recognize(jinja ? jinja : own.data, settings, &known, err);
    if (status == CZ_OK)
        status = cz_chat_open_as(tokenizer, &known, out, err);
    if (status != CZ_ERR_UNSUPPORTED)
        cz_error_prefix(status, err, "%s", jinja ? "--chat_template_path" : cz_repo_name(repo));

cleanup:
    free(known.default_system);
    free(own.data);
    cJSON_Delete(settings);
    return status;
}

int32_t cz_chat_end_id(const cz_chat *chat)
{
    return chat->end_id;
}

void cz_chat_close(cz_chat *chat)
{
    if (!chat)
        return;
    for (size_t i = 0; i < CZ_LENGTH(roles); i++)
        free(chat->headers[i].ids);
    free(chat->default_system);
    free(chat);
}

/* The length of the white space character, to Python, that starts or ends the text, or 0. */
static size_t space_nbytes(cz_text text, bool at_end)
{
    static const char *const spaces[] = {
        " ",      "\n",     "\t",     "\r",       "\v",     "\f",     "\x1c",   "\x1d",
        "\x1e",   "\x1f",   "\u00a0", "\xc2\x85", "\u1680", "\u2000", "\u2001", "\u2002",
        "\u2003", "\u2004", "\u2005", "\u2006",   "\u2007", "\u2008", "\u2009", "\u200a",
        "\u2028", "\u2029", "\u202f", "\u205f",   "\u3000"};
    for (size_t i = 0; i < CZ_LENGTH(spaces); i++) {
        const size_t nbytes = strlen(spaces[i]);
        if (nbytes <= text.nbytes &&
            memcmp(text.data + (at_end ? text.nbytes - nbytes : 0), spaces[i], nbytes) == 0)
            return nbytes;
    }
    return 0;
}

static cz_text trimmed(cz_text text)
{
    for (size_t nbytes; (nbytes = space_nbytes(text, false)) > 0; text.nbytes -= nbytes)
        text.data += nbytes;
    for (size_t nbytes; (nbytes = space_nbytes(text, true)) > 0;)
        text.nbytes -= nbytes;
    return text;
}

static bool has_role(const cz_message *message, const char *role)
{
    return strcmp(message->role, role) == 0;
}

/* NULL for a role that is not known. */
static const cz_token_list *header_of(const cz_chat *chat, const char *role)
{
    for (size_t i = 0; i < CZ_LENGTH(roles); i++) {
        if (strcmp(role, roles[i]) == 0)
            return &chat->headers[i];
    }
    return NULL;
}

static cz_status add_turn(const cz_chat *chat, const cz_message *message, bool is_first,
                          cz_string *text, cz_error *err)
{
    if (!header_of(chat, message->role))
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "the role \"%.40s\"", message->role);
    cz_text content = {message->content, strlen(message->content)};
    if (chat->form == &llama_form)
        content = trimmed(content);
    CZ_TRY(add_header(chat, message->role, text, err));
    if (is_first && chat->style == CZ_CHAT_LLAMA3_DATED)
        CZ_TRY(cz_string_append(text, DATES, strlen(DATES), err));
    CZ_TRY(cz_string_append(text, content.data, content.nbytes, err));
    return cz_string_format(text, err, "%s%s", chat->form->end, chat->form->after_end);
}

/* Leaves where each message starts in `offsets`, and then where the last one ends. */
static cz_status render(const cz_chat *chat, const cz_message *messages, size_t n_messages,
                        cz_string *text, size_t *offsets, cz_error *err)
{
    const cz_message system = {"system",
                               chat->style == CZ_CHAT_LLAMA3_DATED ? "" : chat->default_system};
    if (system.content && !has_role(&messages[0], "system"))
        CZ_TRY(add_turn(chat, &system, true, text, err));
    for (size_t i = 0; i < n_messages; i++) {
        offsets[i] = text->length;
        CZ_TRY(add_turn(chat, &messages[i], text->length == 0, text, err));
    }
    offsets[n_messages] = text->length;
    if (chat->style == CZ_CHAT_LLAMA3_PROMPTING)
        CZ_TRY(add_header(chat, "assistant", text, err));
    return CZ_OK;
}

/* Keeps a place in the text and the same place in its tokens, by one marker. Counting it, in the
 * turns' content too, needs nothing of how the text between is split. */
typedef struct marker_walk {
    const char *marker;
    int32_t id;
    const char *at;
    size_t index;
} marker_walk;

/* Moves past the markers that start before `limit`. False if the tokens have fewer. */
static bool pass_markers(marker_walk *walk, const char *limit, const cz_token_list *tokens)
{
    for (const char *next; (next = strstr(walk->at, walk->marker)) && next < limit;) {
        walk->at = next + strlen(walk->marker);
        while (walk->index < tokens->count && tokens->ids[walk->index] != walk->id)
            walk->index++;
        if (walk->index++ == tokens->count)
            return false;
    }
    return true;
}

/* Where the tokens from `start` on leave a header. A token that joins the header's line break to
 * the content is past it. */
static size_t pass_header(const cz_token_list *header, const cz_token_list *tokens, size_t start)
{
    size_t index = start + 1;
    for (size_t k = 1; k < header->count && index < tokens->count; k++, index++) {
        if (tokens->ids[index] != header->ids[k])
            break;
    }
    return index;
}

static void set_labels(int32_t *labels, const cz_token_list *tokens, size_t begin, size_t end,
                       bool is_learnt)
{
    for (size_t i = begin; i < end; i++)
        labels[i] = is_learnt ? tokens->ids[i] : CZ_NO_TOKEN;
}

static bool label_turns(const cz_chat *chat, cz_conversation conversation, const char *text,
                        const size_t *offsets, const cz_token_list *tokens, int32_t *labels)
{
    const size_t n_before = chat->form == &llama_form;
    const size_t n_prompt = conversation.n_prompt_messages;
    marker_walk starts = {chat->form->start, chat->start_id, text, n_before};
    marker_walk ends = {chat->form->end, chat->end_id, text, n_before};
    /* A whole turn lasts until the next starts. What precedes the first is like a turn. */
    size_t whole_start = 0;
    bool learns_whole = conversation.learns_whole_turns && n_prompt == 0;
    set_labels(labels, tokens, 0, tokens->count, false);
    for (size_t i = 0; i < conversation.n_messages; i++) {
        if (!pass_markers(&starts, text + offsets[i] + 1, tokens) ||
            !pass_markers(&ends, text + offsets[i + 1], tokens))
            return false;
        const size_t start = starts.index - 1;
        const cz_message *message = &conversation.messages[i];
        const bool is_learnt =
            conversation.is_learnt ? conversation.is_learnt[i] : has_role(message, "assistant");
        if (conversation.learns_whole_turns) {
            const cz_token_list *prompting = header_of(chat, "assistant");
            set_labels(labels, tokens, whole_start, start, learns_whole);
            whole_start = i > 0 && i == n_prompt ? pass_header(prompting, tokens, start) : start;
            learns_whole = is_learnt;
        } else {
            const size_t content = pass_header(header_of(chat, message->role), tokens, start);
            set_labels(labels, tokens, content, ends.index, is_learnt);
        }
    }
    if (learns_whole)
        set_labels(labels, tokens, whole_start, tokens->count, true);
    return true;
}

typedef struct rendering {
    cz_string text;
    size_t *offsets;
} rendering;

static cz_status start_encoding(const cz_chat *chat, cz_conversation conversation, rendering *out,
                                cz_token_list *tokens, cz_error *err)
{
    const int32_t begin_id = cz_tokenizer_begin_id(chat->tokenizer);
    tokens->count = 0;
    if (conversation.n_messages == 0)
        return cz_fail(err, CZ_ERR_FORMAT, "the chat has no messages; remove the row");
    CZ_TRY(CZ_NEW(out->offsets, conversation.n_messages + 1, err));
    CZ_TRY(render(chat, conversation.messages, conversation.n_messages, &out->text, out->offsets,
                  err));
    return chat->form == &llama_form ? cz_token_list_append(tokens, &begin_id, 1, err) : CZ_OK;
}

static cz_status finish_encoding(const cz_chat *chat, cz_conversation conversation,
                                 const rendering *rendered, const cz_token_list *tokens,
                                 cz_token_list *labels, cz_error *err)
{
    labels->count = 0;
    CZ_TRY(cz_token_list_append(labels, tokens->ids, tokens->count, err));
    if (!label_turns(chat, conversation, rendered->text.data, rendered->offsets, tokens,
                     labels->ids))
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "a chat whose markers the tokenizer splits");
    return CZ_OK;
}

cz_status cz_chat_encode_each(cz_chat *chat, const cz_conversation *conversations, size_t count,
                              cz_token_list *tokens, cz_token_list *labels, size_t *failed,
                              cz_error *err)
{
    rendering *rendered = NULL;
    cz_text *texts = NULL;
    cz_status status;

    *failed = count;
    CZ_TRY(CZ_NEW(rendered, count, err));
    CZ_TRY_CLEANUP(CZ_NEW(texts, count, err));
    for (size_t i = 0; i < count; i++) {
        *failed = i;
        CZ_TRY_CLEANUP(start_encoding(chat, conversations[i], &rendered[i], &tokens[i], err));
        texts[i] = (cz_text){rendered[i].text.data, rendered[i].text.length};
    }
    *failed = count;
    CZ_TRY_CLEANUP(cz_tokenizer_encode_each(chat->tokenizer, texts, count, tokens, err));
    for (size_t i = 0; i < count; i++) {
        *failed = i;
        CZ_TRY_CLEANUP(
            finish_encoding(chat, conversations[i], &rendered[i], &tokens[i], &labels[i], err));
    }

cleanup:
    for (size_t i = 0; i < count; i++) {
        free(rendered[i].offsets);
        free(rendered[i].text.data);
    }
    free(texts);
    free(rendered);
    return status;
}
