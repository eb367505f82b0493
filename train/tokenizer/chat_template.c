/* A template is known by a hash of all of its text. Only what cannot change how it renders is left
 * out: the spaces between the words of a tag, and how a string is quoted and escaped. So is the
 * default system message, which is kept beside it. */
#include "train/tokenizer/chat_template.h"

#include <ctype.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

#define SYSTEM_START "<|im_start|>system\n"
#define SYSTEM_END "<|im_end|>\n"

static const struct {
    uint64_t fingerprint;
    cz_chat_style style;
} known_templates[] = {
    {0x2b9018a0ab17fcd1U, CZ_CHAT_CHATML},           /* With no default message. */
    {0x02d744073c24978eU, CZ_CHAT_CHATML},           /* The same, defining add_generation_prompt. */
    {0x0405d93cc221b523U, CZ_CHAT_CHATML},           /* SmolLM2 and Qwen2. */
    {0x12518c1df9bd16d2U, CZ_CHAT_CHATML},           /* Qwen2.5. */
    {0xa96d7e81bd263e83U, CZ_CHAT_CHATML},           /* Qwen2.5 as first released. */
    {0xbc0f9c934756f885U, CZ_CHAT_LLAMA3},           /* Llama 3. */
    {0xdc92af50be020ecaU, CZ_CHAT_LLAMA3_PROMPTING}, /* Llama 3.1 as first released. */
    {0xb6f0ee3fa57056f1U, CZ_CHAT_LLAMA3_DATED},     /* Llama 3.1. */
    {0xce4caa28b631d926U, CZ_CHAT_LLAMA3_DATED},     /* Llama 3.2. */
};

typedef struct lexer {
    const char *at;
    cz_string form;    /* What is hashed. NULs, which no template holds, set off its strings. */
    cz_string literal; /* The latest string. */
    char *default_system;
    bool is_readable;
} lexer;

static cz_status read_literal(lexer *l, cz_error *err)
{
    static const char escapes[] = "nrt\\'\"";
    static const char meanings[] = "\n\r\t\\'\"";
    const char quote = *l->at++;
    l->literal.length = 0;
    CZ_TRY(cz_string_append(&l->literal, "", 0, err));
    for (; *l->at != quote; l->at++) {
        const char *escape = l->at[0] == '\\' && l->at[1] ? strchr(escapes, l->at[1]) : NULL;
        /* Jinja turns a raw \r into \n, and has more escapes. */
        if (!escape && strchr("\\\r", *l->at)) {
            l->is_readable = false;
            return CZ_OK;
        }
        CZ_TRY(cz_string_append(&l->literal, escape ? &meanings[escape - escapes] : l->at, 1, err));
        l->at += escape != NULL;
    }
    l->at++;
    return CZ_OK;
}

static cz_status add_literal(lexer *l, cz_error *err)
{
    CZ_TRY(read_literal(l, err));
    const char *text = l->literal.data;
    const char *kind = "s";
    if (cz_starts_with(text, SYSTEM_START) && cz_ends_with(text, SYSTEM_END)) {
        const size_t nbytes = l->literal.length - strlen(SYSTEM_START SYSTEM_END);
        if (!l->default_system)
            CZ_TRY(cz_format(&l->default_system, err, "%.*s", (int)nbytes,
                             text + strlen(SYSTEM_START)));
        kind = "t";
        text = "";
    } else if (l->default_system && strcmp(text, l->default_system) == 0) {
        kind = "m"; /* Qwen2.5 has the message once more, for chats with tools. */
        text = "";
    }
    CZ_TRY(cz_string_append(&l->form, "", 1, err));
    CZ_TRY(cz_string_append(&l->form, kind, 1, err));
    return cz_string_append(&l->form, text, strlen(text) + 1, err);
}

static bool is_in_word(char c)
{
    return isalnum((unsigned char)c) || c == '_';
}

static bool is_in_operator(char c)
{
    return c != '\0' && strchr("=!<>+-*/%{}", c);
}

static cz_status add_tag(lexer *l, const char *closing, cz_error *err)
{
    while (l->is_readable && *l->at && !cz_starts_with(l->at, closing)) {
        const size_t n_spaces = strspn(l->at, " \t\n");
        if (n_spaces > 0) {
            const char before = l->at[-1];
            l->at += n_spaces;
            if ((is_in_word(before) && is_in_word(*l->at)) ||
                (is_in_operator(before) && is_in_operator(*l->at)))
                CZ_TRY(cz_string_append(&l->form, " ", 1, err));
        } else if (*l->at == '\'' || *l->at == '"') {
            CZ_TRY(add_literal(l, err));
        } else {
            CZ_TRY(cz_string_append(&l->form, l->at++, 1, err));
        }
    }
    return CZ_OK;
}

static cz_status add_template(lexer *l, const char *jinja, cz_error *err)
{
    l->at = jinja;
    l->form.length = 0;
    /* Jinja drops one last line break. */
    while (l->is_readable && *l->at && strcmp(l->at, "\n") != 0) {
        if (cz_starts_with(l->at, "{{"))
            CZ_TRY(add_tag(l, "}}", err));
        else if (cz_starts_with(l->at, "{%"))
            CZ_TRY(add_tag(l, "%}", err));
        else
            CZ_TRY(cz_string_append(&l->form, l->at++, 1, err));
    }
    return CZ_OK;
}

cz_status cz_chat_recognize(const char *jinja, cz_chat_template *out, cz_error *err)
{
    lexer l = {.is_readable = true};
    cz_status status = add_template(&l, jinja, err);
    if (status == CZ_OK && l.default_system) /* Which may be there before its turn is. */
        status = add_template(&l, jinja, err);
    *out = (cz_chat_template){.default_system = l.default_system,
                              .fingerprint = cz_hash_bytes(0, l.form.data, l.form.length)};
    for (size_t i = 0; i < CZ_LENGTH(known_templates) && l.is_readable; i++) {
        if (known_templates[i].fingerprint == out->fingerprint)
            out->style = known_templates[i].style;
    }
    free(l.literal.data);
    free(l.form.data);
    return status;
}
