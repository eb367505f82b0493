/* Softmax over a line, in two passes: one finds its largest score and its sum together. */
#ifndef CZ_TRAIN_OPS_CUDA_SOFTMAX_CUH
#define CZ_TRAIN_OPS_CUDA_SOFTMAX_CUH

#include <float.h>
#include <math.h>

#include "train/ops/cuda/lines.cuh"

/* The sum of exp(score - largest). A score of inf or NaN makes it NaN. */
struct cz_exp_sum {
    float largest = -FLT_MAX;
    float sum = 0;

    /* The same sum, in terms of a larger score. */
    __device__ float sum_under(float larger) const
    {
        return sum * __expf(largest - larger);
    }

    __device__ void add(const cz_floats &scores)
    {
        float larger = largest;
        for (size_t i = 0; i < CZ_PACK; i++)
            larger = fmaxf(larger, scores[i]);
        sum = sum_under(larger);
        largest = larger;
        for (size_t i = 0; i < CZ_PACK; i++)
            sum += __expf(scores[i] - largest);
    }
};

/* The scores of a line that count. */
struct cz_score_range {
    size_t begin;
    size_t end;
};

/* In the pack at `first` of a line, scores outside the range become -inf, which weighs nothing. */
__device__ inline void cz_hide_scores(cz_floats &scores, size_t first, cz_score_range range)
{
    if (first >= range.begin && first + CZ_PACK <= range.end)
        return;
    for (size_t i = 0; i < CZ_PACK; i++)
        scores[i] = first + i >= range.begin && first + i < range.end ? scores[i] : -INFINITY;
}

__device__ inline void cz_load_scores(cz_floats &scores, const float *line, size_t first,
                                      cz_score_range range)
{
    cz_load(scores, line + first, range.end - cz_min(first, range.end));
    cz_hide_scores(scores, first, range);
}

/* That pack, as exp(score - shift) times `factor`. */
__device__ inline void cz_load_exp(cz_floats &values, const float *line, size_t first,
                                   cz_score_range range, float shift, float factor)
{
    cz_load_scores(values, line, first, range);
    for (size_t i = 0; i < CZ_PACK; i++)
        values[i] = __expf(values[i] - shift) * factor;
}

/* One thread's partial sum of a line, over the packs at `first`, and at every `step` from there. */
__device__ inline cz_exp_sum cz_sum_exp(const float *line, size_t first, size_t step,
                                        cz_score_range range)
{
    cz_exp_sum partial;
    for (size_t column = first; column < range.end; column += step) {
        cz_floats scores;
        cz_load_scores(scores, line, column, range);
        partial.add(scores);
    }
    return partial;
}

#endif
