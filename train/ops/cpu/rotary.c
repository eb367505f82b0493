#include <math.h>

#include "train/ops/cpu/entries.h"

typedef struct rotary_job {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_rotary_op *op;
} rotary_job;

cz_cpu_room cz_cpu_rotary_room(const cz_op_sizes *sizes)
{
    return (cz_cpu_room){.scratch_numel = 2 * sizes->head_width};
}

static cz_status rotate_tokens(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)err;
    const rotary_job *rotary = job;
    const cz_vector_kernels *vector = rotary->cpu->vector;
    const cz_dtype dtype = rotary->cpu->activation_dtype;
    const cz_rotary_op *op = rotary->op;
    const size_t half = op->n_pairs;
    const cz_slice slice = cz_slice_of(rotary->tokens->n_tokens, CZ_ITEM_TOKENS, index);
    float *cosines = worker->scratch;
    float *sines = cosines + half;
    float *values = sines + half;

    for (size_t t = slice.begin; t < slice.end; t++) {
        const cz_tokens *tokens = rotary->tokens;
        const float position = (float)tokens->positions[t];
        const float *frequencies = cz_frequencies_of(op, tokens->positions, tokens->n_tokens, t);
        for (size_t i = 0; i < half; i++) {
            const float angle = (op->is_inverse ? -position : position) * frequencies[i];
            cosines[i] = op->scale * cosf(angle);
            sines[i] = op->scale * sinf(angle);
        }
        for (size_t head = 0; head < op->n_heads; head++) {
            void *stored = cz_element(op->values, dtype, t * op->stride + head * op->head_width);
            vector->load(values, stored, dtype, 2 * half);
            vector->rotate(values, values + half, cosines, sines, half);
            vector->store(stored, dtype, values, 2 * half);
        }
    }
    return CZ_OK;
}

cz_status cz_cpu_rotary(void *context, const cz_tokens *tokens, const cz_rotary_op *op,
                        cz_error *err)
{
    const rotary_job job = {context, tokens, op};
    const size_t n_items = cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS);
    return cz_cpu_run(context, rotate_tokens, &job, n_items, err);
}
