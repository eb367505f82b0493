/* czero's half of compare.py. Usage: encode_corpus TOKENIZER CORPUS OUT
 * A NUL ends each text of the corpus. OUT gets the ids of each, then those of all as one text read
 * in pieces, each list ending in -1. The seconds of the first part are printed. */
#include <omp.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/support.h"
#include "train/tokenizer/tokenizer.h"

#define PIECE_NBYTES (100 * CZ_KIB)

static void write_ids(FILE *out, cz_token_list *list)
{
    const int32_t end = -1;
    assert_ok(cz_token_list_append(list, &end, 1, &err));
    assert_int_equal(fwrite(list->ids, sizeof end, list->count, out), list->count);
    free(list->ids);
}

static cz_token_list encode_in_pieces(cz_tokenizer *tokenizer, const char *text, size_t nbytes)
{
    cz_token_list tokens = {0};
    for (size_t done = 0, end = 0, used; done < nbytes; done += used) {
        end = cz_min(end + PIECE_NBYTES, nbytes);
        const cz_text piece = {text + done, end - done};
        const cz_piece_place place = {done == 0, end == nbytes};
        assert_ok(cz_tokenizer_encode_piece(tokenizer, piece, place, &used, &tokens, &err));
    }
    return tokens;
}

int main(int argc, char **argv)
{
    FILE *out = argc == 4 ? fopen(argv[3], "wb") : NULL;
    if (!out)
        return EXIT_FAILURE;
    cz_repo *repo = NULL;
    cz_tokenizer *tokenizer = NULL;
    cz_error failure;
    if (cz_repo_open(argv[1], NULL, &repo, &failure) != CZ_OK ||
        cz_tokenizer_open(repo, CZ_NO_TOKEN, &tokenizer, &failure) != CZ_OK) {
        fprintf(stderr, "%s\n", failure.message);
        return EXIT_FAILURE;
    }

    size_t nbytes;
    char *corpus = read_file(argv[2], &nbytes);
    size_t n_texts = 0;
    for (size_t i = 0; i < nbytes; i++)
        n_texts += corpus[i] == '\0';
    cz_text *texts = scratch_alloc(n_texts, sizeof *texts);
    cz_token_list *lists = scratch_alloc(n_texts, sizeof *lists);
    for (size_t i = 0, start = 0; i < n_texts; start += texts[i++].nbytes + 1)
        texts[i] = (cz_text){corpus + start, strlen(corpus + start)};

    const double start = omp_get_wtime();
    assert_ok(cz_tokenizer_encode_each(tokenizer, texts, n_texts, lists, &err));
    printf("%f\n", omp_get_wtime() - start);
    for (size_t i = 0; i < n_texts; i++)
        write_ids(out, &lists[i]);
    cz_token_list whole = encode_in_pieces(tokenizer, corpus, nbytes);
    write_ids(out, &whole);
    cz_tokenizer_close(tokenizer);
    cz_repo_close(repo);
    return fclose(out) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
