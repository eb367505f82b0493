#include "train/tokenizer/wordpiece.h"

#include "core/numbers.h"
#include "train/tokenizer/definition.h"
#include "train/tokenizer/unicode.h"

#define DEFAULT_MAX_CHARACTERS 100
#define MAX_CHARACTERS 1024

cz_status cz_wordpiece_read(cz_wordpiece *wordpiece, const cJSON *model, const char *unknown,
                            const cz_vocabulary *vocabulary, cz_error *err)
{
    *wordpiece = (cz_wordpiece){.vocabulary = vocabulary,
                                .unknown_id = cz_vocabulary_id(vocabulary, unknown),
                                .max_characters = DEFAULT_MAX_CHARACTERS};
    if (wordpiece->unknown_id == CZ_NO_TOKEN)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the unk_token \"%s\" is not in the vocabulary; save the tokenizer again",
                       unknown);
    const cJSON *limit = cz_json_get(model, "max_input_chars_per_word");
    if (limit && (!cz_json_size(limit, &wordpiece->max_characters) ||
                  wordpiece->max_characters > MAX_CHARACTERS))
        return cz_refuse_in_tokenizer("anything but 0 to 1,024 for", limit->string, err);
    const char *prefix = cz_string_at(model, "continuing_subword_prefix", "##");
    if (strlen(prefix) >= sizeof wordpiece->prefix)
        return cz_refuse_in_tokenizer("a continuing_subword_prefix as long as", prefix, err);
    memcpy(wordpiece->prefix, prefix, strlen(prefix) + 1);
    return CZ_OK;
}

static bool is_too_long(const cz_wordpiece *wordpiece, const char *word, size_t nbytes)
{
    if (nbytes <= wordpiece->max_characters)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < nbytes; i++)
        count += cz_starts_character(word[i]);
    return count > wordpiece->max_characters;
}

/* Finds the longest token that is `prefix` and then the start of `rest`, and shortens `*nbytes`. */
static int32_t take_longest(const cz_wordpiece *wordpiece, const char *prefix, const char *rest,
                            size_t *nbytes)
{
    char spelling[sizeof wordpiece->prefix + 4 * MAX_CHARACTERS];
    const size_t prefix_nbytes = strlen(prefix);
    memcpy(spelling, prefix, prefix_nbytes + 1);
    memcpy(spelling + prefix_nbytes, rest, *nbytes);
    for (; *nbytes > 0; *nbytes = cz_previous_offset(rest, *nbytes)) {
        const int32_t id =
            cz_vocabulary_find(wordpiece->vocabulary, spelling, prefix_nbytes + *nbytes);
        if (id != CZ_NO_TOKEN)
            return id;
    }
    return CZ_NO_TOKEN;
}

cz_status cz_wordpiece_encode(const cz_wordpiece *wordpiece, const char *word, size_t nbytes,
                              cz_token_list *tokens, cz_error *err)
{
    const size_t first = tokens->count;
    bool is_known = !is_too_long(wordpiece, word, nbytes);
    for (size_t done = 0; is_known && done < nbytes;) {
        size_t taken = nbytes - done;
        const int32_t id =
            take_longest(wordpiece, done > 0 ? wordpiece->prefix : "", word + done, &taken);
        is_known = id != CZ_NO_TOKEN;
        CZ_TRY(cz_token_list_append(tokens, &id, 1, err));
        done += taken;
    }
    if (is_known)
        return CZ_OK;
    tokens->count = first;
    return cz_token_list_append(tokens, &wordpiece->unknown_id, 1, err);
}
