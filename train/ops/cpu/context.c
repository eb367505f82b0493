#include "train/ops/cpu/context.h"

#include <omp.h>

cz_status cz_cpu_run(cz_cpu *cpu, cz_work_item *item, const void *job, size_t n_items,
                     cz_error *err)
{
    cz_status status = CZ_OK;
#pragma omp parallel num_threads((int)cpu->n_workers)
    {
        cz_cpu_thread *worker = &cpu->workers[omp_get_thread_num()];
        cz_status own_status = CZ_OK;
        omp_set_num_threads(1); /* For oneDNN. It lasts until this region ends. */
#pragma omp for schedule(dynamic) nowait
        for (size_t i = 0; i < n_items; i++) {
            if (own_status == CZ_OK)
                own_status = item(job, i, worker, &worker->error);
        }
        if (own_status != CZ_OK) {
#pragma omp critical
            status = cz_fail(err, own_status, "%s", worker->error.message);
        }
    }
    return status;
}

void cz_cpu_give_gradient(const cz_cpu *cpu, cz_gradient gradient, size_t first, float *values,
                          size_t n)
{
    if (!gradient.data)
        return;
    void *dst = cz_element(gradient.data, cpu->weight_dtype, first);
    if (gradient.add)
        cpu->vector->add(values, dst, cpu->weight_dtype, n);
    cpu->vector->store(dst, cpu->weight_dtype, values, n);
}

void cz_cpu_load_norm_weight(const cz_cpu *cpu, float *dst, const void *weight, float offset,
                             size_t n)
{
    cpu->vector->load(dst, weight, cpu->weight_dtype, n);
    for (size_t i = 0; i < n; i++)
        dst[i] += offset;
}

void cz_cpu_drop(const cz_cpu *cpu, cz_dropout dropout, uint64_t token_seed, size_t head,
                 float *values, size_t first, size_t n)
{
    if (dropout.rate > 0)
        cpu->vector->drop(values, cz_dropout_mask(dropout, token_seed, head), first, n);
}
