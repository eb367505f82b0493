/* A batch has few examples, so one thread takes them, in double precision. */
#include <math.h>
#include <string.h>

#include "train/ops/cpu/entries.h"

static double cross_entropy(const float *logits, size_t n_labels, size_t label, double factor,
                            float *grads)
{
    double top = logits[0];
    double sum = 0;
    for (size_t i = 1; i < n_labels; i++)
        top = fmax(top, logits[i]);
    for (size_t i = 0; i < n_labels; i++)
        sum += exp(logits[i] - top);
    for (size_t i = 0; grads && i < n_labels; i++)
        grads[i] = (float)(factor * (exp(logits[i] - top) / sum - (i == label)));
    return log(sum) + top - logits[label];
}

static double dot(const float *a, const float *b, size_t width)
{
    double sum = 0;
    for (size_t i = 0; i < width; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* The squared error of the cosine of two vectors that lie end to end. */
static double cosine_error(const float *a, size_t width, double score, double factor, float *cosine,
                           float *grads)
{
    const float *b = a + width;
    const double a_length = fmax(sqrt(dot(a, a, width)), CZ_MIN_VECTOR_LENGTH);
    const double b_length = fmax(sqrt(dot(b, b, width)), CZ_MIN_VECTOR_LENGTH);
    const double value = dot(a, b, width) / (a_length * b_length);
    *cosine = (float)value;
    if (isnan(score))
        return 0;
    const double slope = 2 * factor * (value - score);
    for (size_t i = 0; grads && i < width; i++) {
        const double a_unit = a[i] / a_length;
        const double b_unit = b[i] / b_length;
        grads[i] = (float)(slope * (b_unit - value * a_unit) / a_length);
        grads[width + i] = (float)(slope * (a_unit - value * b_unit) / b_length);
    }
    return (value - score) * (value - score);
}

cz_status cz_cpu_example_loss(void *context, const cz_tokens *tokens, const cz_example_loss_op *op,
                              cz_error *err)
{
    (void)context, (void)err;
    const size_t n_rows_each = op->compares ? 2 : 1;
    if (op->grad_in)
        memset(op->grad_in, 0, tokens->n_rows * op->width * sizeof(float));
    *op->loss = 0;
    for (size_t i = 0; i < tokens->n_rows / n_rows_each; i++) {
        const double answer = op->answers[i];
        const size_t start = i * n_rows_each * op->width;
        float *grads = op->grad_in ? op->grad_in + start : NULL;
        if (op->compares)
            *op->loss += cosine_error(op->in + start, op->width, answer, op->loss_factor,
                                      &op->cosines[i], grads);
        else if (!isnan(answer))
            *op->loss +=
                cross_entropy(op->in + start, op->width, (size_t)answer, op->loss_factor, grads);
    }
    return CZ_OK;
}
