/* Turns ids back into text, in the way that the model's kind implies. */
#include "train/tokenizer/components.h"

#include <stdlib.h>

static cz_status decode_byte_level(const char *spelling, cz_string *text, cz_error *err)
{
    for (; *spelling; spelling += cz_character_nbytes(*spelling)) {
        const int32_t character = cz_character_at(spelling);
        unsigned char byte;
        CZ_TRY(cz_byte_for_character(character, &byte) ? cz_string_append(text, &byte, 1, err)
                                                       : cz_append_character(text, character, err));
    }
    return CZ_OK;
}

static cz_status decode_wordpiece(const char *spelling, const char *prefix, cz_string *text,
                                  cz_error *err)
{
    if (text->length > 0 && cz_starts_with(spelling, prefix))
        spelling += strlen(prefix);
    else if (text->length > 0)
        CZ_TRY(cz_string_append(text, " ", 1, err));
    return cz_string_append(text, spelling, strlen(spelling), err);
}

static cz_status decode_sentencepiece(const char *spelling, bool drops_prefix, cz_string *text,
                                      cz_error *err)
{
    if (cz_starts_with(spelling, "<0x") && strspn(spelling + 3, "0123456789ABCDEF") == 2 &&
        strcmp(spelling + 5, ">") == 0) {
        const unsigned char byte = (unsigned char)strtol(spelling + 3, NULL, 16);
        return cz_string_append(text, &byte, 1, err);
    }
    const cz_spelling sign = cz_spell(CZ_SPACE_SIGN);
    if (drops_prefix && cz_starts_with(spelling, sign.bytes))
        spelling += sign.nbytes;
    return cz_append_replaced(text, spelling, strlen(spelling), sign.bytes, " ", err);
}

static bool prefixes_text(const cz_tokenizer *tokenizer)
{
    return cz_normalizer_adds_prefix(&tokenizer->normalizer) ||
           cz_splitters_prefixing(&tokenizer->splitters) != CZ_PREFIX_NEVER;
}

static cz_status decode_spelling(const cz_tokenizer *tokenizer, const char *spelling, bool is_first,
                                 cz_string *text, cz_error *err)
{
    if (!tokenizer->bpe)
        return decode_wordpiece(spelling, tokenizer->wordpiece.prefix, text, err);
    if (tokenizer->splitters.is_byte_level)
        return decode_byte_level(spelling, text, err);
    return decode_sentencepiece(spelling, is_first && prefixes_text(tokenizer), text, err);
}

/* An added token stands for the text that it is sought as, which is never spelt as bytes. */
static cz_status decode_added(const cz_tokenizer *tokenizer, const cz_added_token *token,
                              bool is_first, cz_string *text, cz_error *err)
{
    cz_string buffers[2] = {{0}};
    cz_text_view view = {token->content, strlen(token->content), CZ_AT_START};
    cz_status status;
    if (token->options.normalized)
        CZ_TRY_CLEANUP(cz_normalize(&tokenizer->normalizer, buffers, &view, err));
    status = tokenizer->splitters.is_byte_level
                 ? cz_string_append(text, view.data, view.nbytes, err)
                 : decode_spelling(tokenizer, view.data, is_first, text, err);

cleanup:
    free(buffers[0].data);
    free(buffers[1].data);
    return status;
}

cz_status cz_tokenizer_decode(const cz_tokenizer *tokenizer, const int32_t *ids, size_t count,
                              cz_string *text, cz_error *err)
{
    CZ_TRY(cz_string_append(text, "", 0, err));
    for (size_t i = 0; i < count; i++) {
        const bool is_first = i == 0 && text->length == 0;
        const cz_added_token *added = cz_added_tokens_by_id(&tokenizer->added, ids[i]);
        const char *spelling = cz_vocabulary_spelling(&tokenizer->vocabulary, ids[i]);
        if (added)
            CZ_TRY(decode_added(tokenizer, added, is_first, text, err));
        else if (spelling)
            CZ_TRY(decode_spelling(tokenizer, spelling, is_first, text, err));
    }
    return CZ_OK;
}
