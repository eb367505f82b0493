/* Pickles that follow each other, as they do in torch.save()'s older container. */
#include "ckpt/formats/torch/pickle.h"
#include "tests/fuzz/fuzz.h"

#define MAX_PICKLES 5

static cz_status find_any(void *state, const char *key, size_t width, size_t numel, size_t *record,
                          cz_error *err)
{
    (void)state, (void)key, (void)width, (void)numel, (void)err;
    *record = 0;
    return CZ_OK;
}

/* Without the container, a pickle's values are reached whatever comes before and after it. */
static void read_bare_pickles(fuzz_input *input)
{
    const cz_fs fs = fuzz_fs(input);
    const cz_storage_record whole = {.nbytes = input->nbytes, .packed_nbytes = input->nbytes};
    const cz_storage_finder finder = {.find = find_any};
    cz_records records = {0};
    cz_arena arena = {0};
    cz_error err;
    size_t position = 0;
    fuzz_require(cz_file_open(&fs, FUZZ_PATH, &records.file, &err) == CZ_OK);
    fuzz_require(cz_records_add(&records, &whole, &err) == CZ_OK);
    for (size_t i = 0; i < MAX_PICKLES; i++) {
        const cz_value *root = NULL;
        const cz_status status =
            cz_pickle_read(&records, 0, &position, &finder, &arena, &root, &err);
        if (!fuzz_succeeded(status, &err))
            break;
        fuzz_values(root, NULL, NULL);
    }
    cz_arena_clear(&arena);
    cz_records_clear(&records);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    fuzz_input input = {.data = data, .nbytes = nbytes};
    read_bare_pickles(&input);
    fuzz_torch_file(&input);
    return 0;
}
