#include "train/ops/cpu.h"

#include <assert.h>
#include <stdio.h>

#include "core/memory.h"
#include "train/ops/cpu/entries.h"
#include "train/ops/cpu/gemm.h"

static cz_cpu_room room_for_both(cz_cpu_room a, cz_cpu_room b)
{
    return (cz_cpu_room){cz_max(a.scratch_numel, b.scratch_numel),
                         cz_max(a.shared_nbytes, b.shared_nbytes)};
}

/* The most that any op needs, with each worker's scratch on pages of its own. */
static cz_cpu_room room_for(const cz_op_sizes *sizes)
{
    const cz_cpu_room rooms[] = {cz_cpu_embedding_room(sizes), cz_cpu_norm_room(sizes),
                                 cz_cpu_head_norm_room(sizes), cz_cpu_rotary_room(sizes),
                                 cz_cpu_attention_room(sizes), cz_cpu_head_room(sizes)};
    cz_cpu_room most = {.scratch_numel = cz_cpu_gemm_scratch_numel()};
    for (size_t i = 0; i < CZ_LENGTH(rooms); i++)
        most = room_for_both(most, rooms[i]);
    most.scratch_numel = cz_round_up(most.scratch_numel, 4 * CZ_KIB / sizeof(float));
    return most;
}

static size_t room_nbytes(cz_cpu_room room, size_t n_workers)
{
    return n_workers * room.scratch_numel * sizeof(float) + room.shared_nbytes;
}

static size_t outline_nbytes(void *context, const cz_op_sizes *sizes)
{
    const size_t *n_workers = context;
    return room_nbytes(room_for(sizes), *n_workers);
}

static size_t workspace_nbytes(void *context, const cz_op_sizes *sizes)
{
    return outline_nbytes(&((cz_cpu *)context)->n_workers, sizes);
}

static cz_status reserve(void *context, const cz_op_sizes *sizes, cz_error *err)
{
    cz_cpu *cpu = context;
    const cz_cpu_room most = room_for_both(cpu->reserved, room_for(sizes));
    const size_t nbytes = room_nbytes(most, cpu->n_workers);
    if (nbytes > cpu->workspace.nbytes) {
        cz_buffer_free(&cpu->workspace);
        CZ_TRY(cz_buffer_alloc(cz_cpu_device(), nbytes, &cpu->workspace, err));
    }
    cpu->reserved = most;

    float *floats = cpu->workspace.data;
    for (size_t i = 0; i < cpu->n_workers; i++)
        cpu->workers[i].scratch = floats + i * most.scratch_numel;
    cpu->shared = floats + cpu->n_workers * most.scratch_numel;
    return CZ_OK;
}

static void destroy(void *context)
{
    cz_cpu *cpu = context;
    for (size_t i = 0; i < cpu->n_workers; i++)
        cz_matmul_destroy(cpu->workers[i].matmul);
    cz_buffer_free(&cpu->workspace);
    free(cpu->workers);
    free(cpu);
}

static cz_status hire_workers(cz_cpu *cpu, size_t count, cz_error *err)
{
    CZ_TRY(CZ_NEW(cpu->workers, count, err));
    for (; cpu->n_workers < count; cpu->n_workers++)
        CZ_TRY(cz_matmul_create(&cpu->workers[cpu->n_workers].matmul, err));
    return CZ_OK;
}

cz_status cz_cpu_ops_create_with(const cz_cpu_setup *setup, cz_ops *out, cz_error *err)
{
    assert(setup->n_threads > 0 && cz_isa_is_supported(setup->isa));
    cz_cpu *cpu = NULL;
    *out = (cz_ops){0};
    CZ_TRY(CZ_NEW(cpu, 1, err));
    cpu->weight_dtype = setup->weight_dtype;
    cpu->activation_dtype = setup->activation_dtype;
    cpu->vector = cz_vector_kernels_for(setup->isa);
#ifdef __x86_64__
    if (setup->isa == CZ_ISA_AVX512 && cz_matmul_has_only_avx512_bf16())
        cpu->own_matmul = cz_matmul_avx512;
#endif
    snprintf(cpu->name, sizeof cpu->name, "%s, %s matmuls", cz_isa_name(setup->isa),
             cz_dtype_name(setup->activation_dtype));
    const cz_status status = hire_workers(cpu, setup->n_threads, err);
    if (status != CZ_OK) {
        destroy(cpu);
        return status;
    }

    *out = (cz_ops){
        .name = cpu->name,
        .context = cpu,
        .device = cz_cpu_device(),
        .weight_dtype = cpu->weight_dtype,
        .activation_dtype = cpu->activation_dtype,
        .workspace_nbytes = workspace_nbytes,
        .reserve = reserve,
        .destroy = destroy,
        .embedding = cz_cpu_embedding,
        .embedding_backward = cz_cpu_embedding_backward,
        .norm = cz_cpu_norm,
        .norm_backward = cz_cpu_norm_backward,
        .linear = cz_cpu_linear,
        .linear_backward = cz_cpu_linear_backward,
        .gate = cz_cpu_gate,
        .gate_backward = cz_cpu_gate_backward,
        .head_norm = cz_cpu_head_norm,
        .head_norm_backward = cz_cpu_head_norm_backward,
        .rotary = cz_cpu_rotary,
        .attention = cz_cpu_attention,
        .attention_backward = cz_cpu_attention_backward,
        .pool = cz_cpu_pool,
        .pool_backward = cz_cpu_pool_backward,
        .head = cz_cpu_head,
        .example_loss = cz_cpu_example_loss,
    };
    return CZ_OK;
}

static cz_dtype choose_activation_dtype(cz_dtype weight_dtype, cz_isa isa)
{
    const bool native = weight_dtype == CZ_BF16 && isa == CZ_ISA_AVX512;
    return native && cz_matmul_has_bf16() ? CZ_BF16 : CZ_FP32;
}

cz_status cz_cpu_ops_create(cz_dtype weight_dtype, cz_ops *out, cz_error *err)
{
    cz_cpu_setup setup = {.n_threads = cz_thread_count(), .weight_dtype = weight_dtype};
    *out = (cz_ops){0};
    CZ_TRY(cz_isa_select(&setup.isa, err));
    setup.activation_dtype = choose_activation_dtype(weight_dtype, setup.isa);
    return cz_cpu_ops_create_with(&setup, out, err);
}

cz_status cz_cpu_ops_outline(cz_dtype weight_dtype, const size_t *n_threads, cz_ops *out,
                             cz_error *err)
{
    cz_isa isa;
    CZ_TRY(cz_isa_select(&isa, err));
    *out = (cz_ops){
        .context = (void *)n_threads,
        .weight_dtype = weight_dtype,
        .activation_dtype = choose_activation_dtype(weight_dtype, isa),
        .workspace_nbytes = outline_nbytes,
    };
    return CZ_OK;
}
