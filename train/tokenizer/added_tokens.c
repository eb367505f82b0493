#include "train/tokenizer/added_tokens.h"

#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"

/* A search compares at most this much at each place. */
#define MAX_CONTENT_NBYTES 1024

/* Node 0 is the root, so 0 also stands for no node. */
typedef struct cz_trie_node {
    size_t first_child;
    size_t next_sibling;
    size_t token; /* One more than the index of the token that ends here, or 0. */
    char byte;
} cz_trie_node;

void cz_added_tokens_clear(cz_added_tokens *added)
{
    for (size_t i = 0; i < added->count; i++)
        free(added->tokens[i].content);
    free(added->tokens);
    for (size_t i = 0; i < CZ_LENGTH(added->by_kind); i++)
        free(added->by_kind[i].nodes);
    cz_name_map_clear(&added->indices);
    *added = (cz_added_tokens){0};
}

static size_t find_child(const cz_trie_node *nodes, size_t parent, char byte)
{
    size_t child = nodes[parent].first_child;
    while (child != 0 && nodes[child].byte != byte)
        child = nodes[child].next_sibling;
    return child;
}

static cz_status add_to_trie(cz_added_index *index, cz_text_view pattern, size_t token,
                             cz_error *err)
{
    CZ_TRY(
        CZ_RESERVE(index->nodes, index->nodes_capacity, index->n_nodes + pattern.nbytes + 1, err));
    cz_trie_node *nodes = index->nodes;
    if (index->n_nodes == 0)
        nodes[index->n_nodes++] = (cz_trie_node){0};
    index->first_bytes[(unsigned char)pattern.data[0]] = true;

    size_t node = 0;
    for (size_t i = 0; i < pattern.nbytes; i++) {
        size_t child = find_child(nodes, node, pattern.data[i]);
        if (child == 0) {
            child = index->n_nodes++;
            nodes[child] =
                (cz_trie_node){.next_sibling = nodes[node].first_child, .byte = pattern.data[i]};
            nodes[node].first_child = child;
        }
        node = child;
    }
    if (nodes[node].token == 0)
        nodes[node].token = token + 1;
    return CZ_OK;
}

static void forbid_cuts(cz_added_index *index, cz_text_view pattern, cz_added_options options,
                        bool adds_prefix)
{
    const unsigned char *bytes = (const unsigned char *)pattern.data;
    for (size_t i = 1; i < pattern.nbytes; i++)
        index->pairs[bytes[i - 1]][bytes[i]] = true;
    index->before_cut[bytes[pattern.nbytes - 1]] |=
        options.single_word || options.rstrip || adds_prefix;
    index->after_cut[bytes[0]] |= options.single_word;
}

cz_status cz_added_tokens_index(cz_added_tokens *added, const cz_normalizer *normalizer,
                                bool adds_prefix, cz_error *err)
{
    cz_string buffers[2] = {{0}};
    cz_status status = CZ_OK;
    for (size_t i = 0; i < added->count; i++) {
        const cz_added_token *token = &added->tokens[i];
        cz_added_index *index = &added->by_kind[token->options.normalized];
        cz_text_view pattern = {token->content, strlen(token->content), CZ_AT_START};
        if (token->options.normalized)
            CZ_TRY_CLEANUP(cz_normalize(normalizer, buffers, &pattern, err));
        if (pattern.nbytes == 0)
            continue;
        CZ_TRY_CLEANUP(add_to_trie(index, pattern, i, err));
        forbid_cuts(index, pattern, token->options, adds_prefix);
    }

cleanup:
    free(buffers[0].data);
    free(buffers[1].data);
    return status;
}

bool cz_added_tokens_can_cut(const cz_added_tokens *added, bool normalized, cz_seam seam)
{
    const cz_added_index *index = &added->by_kind[normalized];
    const cz_spelling spelling = cz_spell(seam.before);
    const unsigned char before = (unsigned char)spelling.bytes[spelling.nbytes - 1];
    const unsigned char after = (unsigned char)cz_spell(seam.after).bytes[0];
    return !index->pairs[before][after] && !index->before_cut[before] && !index->after_cut[after];
}

cz_status cz_added_tokens_put(cz_added_tokens *added, const char *content, int32_t id,
                              cz_added_options options, cz_error *err)
{
    if (strlen(content) > MAX_CONTENT_NBYTES)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the added token with id %d has %zu bytes, and the limit is %d; remove it",
                       id, strlen(content), MAX_CONTENT_NBYTES);
    size_t index = added->count;
    if (!cz_name_map_get(&added->indices, content, &index)) {
        CZ_TRY(CZ_RESERVE(added->tokens, added->capacity, index + 1, err));
        CZ_TRY(cz_format(&added->tokens[index].content, err, "%s", content));
        added->count++;
        CZ_TRY(cz_name_map_put(&added->indices, added->tokens[index].content, index, err));
    }
    added->tokens[index].id = id;
    added->tokens[index].options = options;
    return CZ_OK;
}

const cz_added_token *cz_added_tokens_by_content(const cz_added_tokens *added, const char *content)
{
    size_t index;
    return cz_name_map_get(&added->indices, content, &index) ? &added->tokens[index] : NULL;
}

const cz_added_token *cz_added_tokens_by_id(const cz_added_tokens *added, int32_t id)
{
    for (size_t i = 0; i < added->count; i++) {
        if (added->tokens[i].id == id)
            return &added->tokens[i];
    }
    return NULL;
}

static int32_t character_before(const cz_added_search *search, size_t offset)
{
    return cz_character_at(search->text + cz_previous_offset(search->text, offset));
}

static bool is_within_word(const cz_added_search *search, size_t begin, size_t end)
{
    return (begin > 0 && cz_is_word_character(character_before(search, begin))) ||
           (end < search->nbytes && cz_is_word_character(cz_character_at(search->text + end)));
}

/* Moves the search to the end of the token that it finds. */
static const cz_added_token *longest_at(const cz_added_tokens *added, cz_added_search *search,
                                        size_t offset)
{
    const cz_trie_node *nodes = added->by_kind[search->normalized].nodes;
    const cz_added_token *longest = NULL;
    for (size_t node = 0; offset < search->nbytes; offset++) {
        node = find_child(nodes, node, search->text[offset]);
        if (node == 0)
            break;
        if (nodes[node].token != 0) {
            longest = &added->tokens[nodes[node].token - 1];
            search->offset = offset + 1;
        }
    }
    return longest;
}

/* A token may lie in the spaces that the one before it swallowed. They are not read again. */
static void take_token(cz_added_search *search, const cz_added_token *token, size_t begin)
{
    const char *text = search->text;
    size_t end = search->offset;
    while (token->options.lstrip && begin > search->end &&
           cz_is_space(character_before(search, begin)))
        begin = cz_previous_offset(text, begin);
    if (token->options.rstrip)
        end = cz_max(end, search->end);
    while (token->options.rstrip && end < search->nbytes &&
           cz_is_space(cz_character_at(text + end)))
        end += cz_character_nbytes(text[end]);
    search->id = token->id;
    search->begin = begin;
    search->end = end;
}

bool cz_added_tokens_next(const cz_added_tokens *added, cz_added_search *search)
{
    const bool *first_bytes = added->by_kind[search->normalized].first_bytes;
    for (size_t begin = search->offset; begin < search->nbytes; begin++) {
        if (!first_bytes[(unsigned char)search->text[begin]])
            continue;
        const cz_added_token *token = longest_at(added, search, begin);
        if (!token)
            continue;
        if (!token->options.single_word || !is_within_word(search, begin, search->offset)) {
            take_token(search, token, begin);
            return true;
        }
        begin = search->offset - 1;
    }
    return false;
}
