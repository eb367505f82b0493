#include "ckpt/formats/safetensors/safetensors.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    fuzz_input input = {.data = data, .nbytes = nbytes};
    const cz_fs fs = fuzz_fs(&input);
    cz_error err;
    cz_table *table = NULL;
    if (fuzz_succeeded(cz_safetensors_open(&fs, FUZZ_PATH, &table, &err), &err))
        fuzz_table(table, &input);
    fuzz_require(input.n_open == 0);
    return 0;
}
