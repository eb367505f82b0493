/* Times tokenizing, for tokens.py.
 *
 * Usage: bench_tokens MODEL FILE
 * Each line of the file is a text. It prints the number of their tokens, and the seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/files.h"
#include "core/numbers.h"
#include "core/system.h"
#include "train/tokenizer/tokenizer.h"

#define BATCH_TEXTS 4096

static cz_status count_tokens(cz_tokenizer *tokenizer, const cz_string *file, size_t *n_tokens,
                              cz_error *err)
{
    static cz_text texts[BATCH_TEXTS];
    static cz_token_list lists[BATCH_TEXTS];
    cz_status status = CZ_OK;
    for (size_t done = 0; done < file->length && status == CZ_OK;) {
        size_t count = 0;
        for (; count < BATCH_TEXTS && done < file->length; done += texts[count++].nbytes + 1)
            texts[count] = (cz_text){file->data + done, strcspn(file->data + done, "\n")};
        status = cz_tokenizer_encode_each(tokenizer, texts, count, lists, err);
        for (size_t i = 0; i < count; i++) {
            *n_tokens += lists[i].count;
            free(lists[i].ids);
            lists[i] = (cz_token_list){0};
        }
    }
    return status;
}

static cz_status run(const char *model, const char *path, cz_error *err)
{
    cz_repo *repo = NULL;
    cz_tokenizer *tokenizer = NULL;
    cz_string file = {0};
    size_t n_tokens = 0;
    cz_status status;
    CZ_TRY(cz_repo_open(model, NULL, &repo, err));
    CZ_TRY_CLEANUP(cz_tokenizer_open(repo, CZ_NO_TOKEN, &tokenizer, err));
    CZ_TRY_CLEANUP(cz_read_bytes(cz_system_fs(), path, CZ_GIB, &file, err));
    const double start = cz_seconds();
    CZ_TRY_CLEANUP(count_tokens(tokenizer, &file, &n_tokens, err));
    printf("%zu %.9f\n", n_tokens, cz_seconds() - start);

cleanup:
    free(file.data);
    cz_tokenizer_close(tokenizer);
    cz_repo_close(repo);
    return status;
}

int main(int argc, char **argv)
{
    cz_error err;
    const cz_status status =
        argc == 3 ? run(argv[1], argv[2], &err) : cz_fail(&err, CZ_ERR_ARGUMENT, "give MODEL FILE");
    if (status != CZ_OK)
        fprintf(stderr, "bench_tokens: %s\n", err.message);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
