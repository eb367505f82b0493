#include "train/data/preview.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "core/numbers.h"

/* The rest is shown as three dots. */
#define SHOWN_COLUMNS 8
#define SHOWN_NAME_CHARACTERS 32
#define SHOWN_ROW_CHARACTERS 72
#define SHOWN_IDS 12
/* A row with labels is stretches that are learnt or not, and each shows its two ends. */
#define SHOWN_STRETCHES 7
#define SHOWN_FIRST_TOKENS 40
#define SHOWN_LAST_TOKENS 12

/* What does not fit is left out whole. */
static __attribute__((format(printf, 2, 3))) void append(cz_preview *preview, const char *format,
                                                         ...)
{
    const size_t length = strlen(preview->text);
    const size_t room = sizeof preview->text - length;
    va_list args;
    va_start(args, format);
    if ((size_t)vsnprintf(preview->text + length, room, format, args) >= room)
        preview->text[length] = '\0';
    va_end(args);
}

/* Returns what is left of the text. */
static const char *append_escaped(cz_preview *preview, const char *text, size_t max_characters)
{
    for (size_t i = 0; i < max_characters && *text; i++) {
        int32_t c;
        const int nbytes = (int)utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &c);
        if (nbytes < 0)
            append(preview, "\\x%02x", (unsigned char)*text);
        else if (c == '\n' || c == '\t')
            append(preview, c == '\n' ? "\\n" : "\\t");
        else if (utf8proc_category(c) == UTF8PROC_CATEGORY_CC)
            append(preview, "\\x%02x", (unsigned)c);
        else
            append(preview, "%.*s", nbytes, text);
        text += nbytes < 0 ? 1 : nbytes;
    }
    return text;
}

static void append_quoted(cz_preview *preview, const char *text, size_t max_characters)
{
    append(preview, "\"");
    const char *rest = append_escaped(preview, text, max_characters);
    append(preview, "\"%s", *rest ? "..." : "");
}

cz_preview cz_column_names(const cJSON *row)
{
    cz_preview preview = {0};
    const cJSON *column = row->child;
    append(&preview, !column ? "no columns" : column->next ? "the columns " : "the column ");
    for (size_t i = 0; i < SHOWN_COLUMNS && column; i++, column = column->next) {
        append_quoted(&preview, column->string, SHOWN_NAME_CHARACTERS);
        append(&preview, "%s", column->next ? ", " : "");
    }
    append(&preview, "%s", column ? "..." : "");
    return preview;
}

cz_preview cz_quoted(const char *name)
{
    cz_preview preview = {0};
    append_quoted(&preview, name, SHOWN_NAME_CHARACTERS);
    return preview;
}

static cz_status show_tokens(const cz_tokenizer *tokenizer, const int32_t *tokens, size_t n_tokens,
                             cz_preview *preview, cz_error *err)
{
    if (!tokenizer) {
        for (size_t i = 0; i < cz_min(n_tokens, SHOWN_IDS); i++)
            append(preview, "%s%d", i == 0 ? "[" : ", ", tokens[i]);
        append(preview, n_tokens > SHOWN_IDS ? ", ...]" : "]");
        return CZ_OK;
    }
    cz_string text = {0};
    const size_t n_decoded = cz_min(n_tokens, 4 * SHOWN_ROW_CHARACTERS + 1);
    const cz_status status = cz_tokenizer_decode(tokenizer, tokens, n_decoded, &text, err);
    if (status == CZ_OK)
        append_quoted(preview, text.data ? text.data : "", SHOWN_ROW_CHARACTERS);
    free(text.data);
    return status;
}

static cz_status spell_tokens(const cz_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                              cz_string *line, cz_error *err)
{
    cz_preview spelt = {0};
    cz_string text = {0};
    cz_status status = CZ_OK;
    if (tokenizer) {
        status = cz_tokenizer_decode(tokenizer, tokens, count, &text, err);
        append_escaped(&spelt, text.data ? text.data : "", sizeof spelt.text);
    } else {
        for (size_t i = 0; i < count; i++)
            append(&spelt, "%s%d", i == 0 ? "" : " ", tokens[i]);
    }
    free(text.data);
    CZ_TRY(status);
    return cz_string_format(line, err, "%s", spelt.text);
}

static cz_status spell_ends(const cz_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                            cz_string *line, cz_error *err)
{
    if (count <= SHOWN_FIRST_TOKENS + SHOWN_LAST_TOKENS)
        return spell_tokens(tokenizer, tokens, count, line, err);
    CZ_TRY(spell_tokens(tokenizer, tokens, SHOWN_FIRST_TOKENS, line, err));
    CZ_TRY(cz_string_format(line, err, " ... "));
    return spell_tokens(tokenizer, tokens + count - SHOWN_LAST_TOKENS, SHOWN_LAST_TOKENS, line,
                        err);
}

/* Nothing comes before the first token to predict it. */
static bool is_learnt(const cz_example *example, size_t index)
{
    return index > 0 && example->labels[index] != CZ_NO_TARGET;
}

static cz_status mark_row(const cz_tokenizer *tokenizer, const cz_example *example, cz_string *line,
                          cz_error *err)
{
    size_t end = 0;
    for (size_t i = 0; i < SHOWN_STRETCHES && end < example->n_tokens; i++) {
        const size_t begin = end;
        const bool marks = is_learnt(example, begin);
        while (end < example->n_tokens && is_learnt(example, end) == marks)
            end++;
        const int32_t *tokens = marks ? example->labels : example->tokens;
        CZ_TRY(
            cz_string_format(line, err, "%s%s", i > 0 && !tokenizer ? " " : "", marks ? "[[" : ""));
        CZ_TRY(spell_ends(tokenizer, tokens + begin, end - begin, line, err));
        CZ_TRY(cz_string_format(line, err, "%s", marks ? "]]" : ""));
    }
    return cz_string_format(line, err, "\"%s", end < example->n_tokens ? "..." : "");
}

static cz_status log_marked_row(const cz_log *log, const char *path, const cz_tokenizer *tokenizer,
                                const cz_example *example, cz_error *err)
{
    cz_string line = {0};
    const cz_status status = mark_row(tokenizer, example, &line, err);
    if (status == CZ_OK)
        cz_log_message(log, CZ_LOG_INFO, "%s: the first row, with [[what is learnt]], is \"%s",
                       path, line.data);
    free(line.data);
    return status;
}

cz_status cz_log_first_row(const cz_log *log, const char *path, const cz_tokenizer *tokenizer,
                           cz_train_task task, const cz_example *example, cz_error *err)
{
    if (cz_task_predicts_next_tokens(task) && example->labels)
        return log_marked_row(log, path, tokenizer, example, err);
    cz_preview start = {0};
    cz_preview more = {0};
    const bool has_two_rows = cz_task_rows_an_example(task) == 2;
    const size_t n_first = has_two_rows ? example->n_first : example->n_tokens;
    CZ_TRY(show_tokens(tokenizer, example->tokens, n_first, &start, err));
    if (has_two_rows) {
        append(&more, " and ");
        CZ_TRY(show_tokens(tokenizer, example->tokens + n_first, example->n_tokens - n_first, &more,
                           err));
        if (!isnan(example->answer))
            append(&more, ", with the score %g", example->answer);
    }
    cz_log_message(log, CZ_LOG_INFO, "%s: the first row is %s%s", path, start.text, more.text);
    return CZ_OK;
}
