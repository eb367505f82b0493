/* The input is a tokenizer's folder and a text to encode. Each file starts after a line such as
 * "@@vocab.txt", and the text after "@@text". Cutting the text into pieces must not matter. */
#include <stdlib.h>
#include <string.h>

#include "core/encoding.h"
#include "core/folders.h"
#include "core/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "train/tokenizer/tokenizer.h"

#define MARK "@@"
#define MAX_ROW_TOKENS 40 /* More than any wrapping. */

/* Stands in for the hub, which is then not linked. */
struct cz_repo {
    fuzz_input file; /* The one that is being read. It comes first: the two share an address. */
    cz_text input;
    cz_names paths;
};

/* The offset of `word`, or else the text's length. */
static size_t offset_of(cz_text text, const char *word)
{
    const size_t length = strlen(word);
    for (size_t i = 0; i + length <= text.nbytes; i++) {
        if (text.data[i] == word[0] && memcmp(text.data + i, word, length) == 0)
            return i;
    }
    return text.nbytes;
}

/* Its data is NULL if the input has no such part. */
static cz_text find_part(cz_text input, const char *name)
{
    char *line = NULL;
    fuzz_require(cz_format(&line, NULL, MARK "%s\n", name) == CZ_OK);
    const size_t start = offset_of(input, line) + strlen(line);
    free(line);
    if (start > input.nbytes)
        return (cz_text){0};
    const cz_text rest = {input.data + start, input.nbytes - start};
    return (cz_text){rest.data, offset_of(rest, MARK)};
}

const char *cz_repo_name(const cz_repo *repo)
{
    (void)repo;
    return FUZZ_PATH;
}

cz_status cz_repo_find(cz_repo *repo, const char *file, const char **path, cz_error *err)
{
    *path = NULL;
    if (!find_part(repo->input, file).data)
        return CZ_OK;
    char *joined = NULL;
    CZ_TRY(cz_join(FUZZ_PATH, file, &joined, err));
    fuzz_require(cz_names_add(&repo->paths, joined, err) == CZ_OK);
    free(joined);
    *path = repo->paths.names[repo->paths.count - 1];
    return CZ_OK;
}

/* A file's size is asked for before it is read. */
static int choose_file(void *context, const char *path, cz_path_info *info)
{
    cz_repo *repo = context;
    const cz_text part = find_part(repo->input, cz_base_name(path));
    repo->file.data = (const uint8_t *)part.data;
    repo->file.nbytes = part.nbytes;
    *info = (cz_path_info){CZ_PATH_FILE, part.nbytes};
    return 0;
}

static void check_pieces(cz_tokenizer *tokenizer, cz_text text, const cz_token_list *whole)
{
    cz_token_list tokens = {0};
    const size_t step = 1 + text.nbytes / 64;
    for (size_t done = 0, end = 0, used; done < text.nbytes; done += used) {
        end = cz_min(end + step, text.nbytes);
        const cz_text piece = {text.data + done, end - done};
        const cz_piece_place place = {done == 0, end == text.nbytes};
        cz_error err;
        fuzz_require(cz_tokenizer_encode_piece(tokenizer, piece, place, &used, &tokens, &err) ==
                     CZ_OK);
    }
    fuzz_require(tokens.count == whole->count);
    for (size_t i = 0; i < tokens.count; i++)
        fuzz_require(tokens.ids[i] == whole->ids[i]);
    free(tokens.ids);
}

static void check_row(const cz_tokenizer *tokenizer, const cz_token_list *tokens)
{
    cz_wrapped row = {0};
    cz_string text = {0};
    const cz_token_list *ids = &row.tokens;
    fuzz_require(cz_tokenizer_wrap(tokenizer, tokens, tokens, MAX_ROW_TOKENS, &row, NULL) == CZ_OK);
    fuzz_require(ids->count <= MAX_ROW_TOKENS && ids->count == row.types.count);
    for (size_t i = 0; i < ids->count; i++)
        fuzz_require((size_t)ids->ids[i] < cz_tokenizer_n_ids(tokenizer));
    fuzz_require(cz_tokenizer_decode(tokenizer, ids->ids, ids->count, &text, NULL) == CZ_OK);
    free(text.data);
    free(row.types.ids);
    free(row.tokens.ids);
}

static void check_text(cz_tokenizer *tokenizer, cz_text text)
{
    cz_error err;
    cz_token_list tokens = {0};
    const cz_status status = cz_tokenizer_encode(tokenizer, text.data, text.nbytes, &tokens, &err);
    fuzz_require(status == CZ_OK || strstr(err.message, "regex"));
    for (size_t i = 0; i < tokens.count; i++)
        fuzz_require((size_t)tokens.ids[i] < cz_tokenizer_n_ids(tokenizer));
    if (status == CZ_OK) {
        check_pieces(tokenizer, text, &tokens);
        check_row(tokenizer, &tokens);
    }
    free(tokens.ids);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    cz_repo repo = {.input = {(const char *)data, nbytes}};
    cz_fs fs = fuzz_fs(&repo.file);
    fs.stat = choose_file;

    cz_error err;
    cz_tokenizer *tokenizer;
    const cz_text text = find_part(repo.input, "text");
    const cz_status status = cz_tokenizer_open_on(&fs, &repo, CZ_NO_TOKEN, &tokenizer, &err);
    bool is_text = false;
    fuzz_require(cz_check_text(text.data, text.nbytes, &is_text, NULL) == CZ_OK);
    if (status != CZ_ERR_NOT_FOUND && fuzz_succeeded(status, &err) && text.data && is_text)
        check_text(tokenizer, text);
    cz_tokenizer_close(tokenizer);
    cz_names_clear(&repo.paths);
    fuzz_require(repo.file.n_open == 0);
    return 0;
}
