#include "train/ops/cpu/matmul.h"

#include <assert.h>
#include <dnnl.h>
#include <dnnl_debug.h>
#include <string.h>

#include "core/device/device.h"
#include "core/memory.h"
#include "core/numbers.h"

/* A training step uses dozens of shapes, or with adapters over a hundred, and most of them change
 * with the number of tokens. */
#define MAX_PLANS 256

enum {
    SIDE_A,
    SIDE_B,
    SIDE_OUT,
    N_SIDES,
    SCRATCHPAD = N_SIDES,
    N_ARGUMENTS
};

/* All that a primitive depends on. It has no padding, so memcmp() compares it. */
typedef struct plan_key {
    dnnl_dims_t dims[N_SIDES];
    dnnl_dims_t strides[N_SIDES];
    int64_t type; /* Of a and b. */
    int64_t add;
} plan_key;

typedef struct plan {
    plan_key key;
    uint64_t last_use;          /* 0: this place is free. */
    dnnl_primitive_t primitive; /* NULL: oneDNN refused. */
    dnnl_memory_t arguments[N_ARGUMENTS];
    size_t scratchpad_nbytes;
} plan;

struct cz_matmul {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    cz_buffer scratchpad;
    uint64_t n_uses;
    plan plans[MAX_PLANS];
};

static cz_status check(dnnl_status_t status, cz_error *err)
{
    if (status == dnnl_success)
        return CZ_OK;
    if (status == dnnl_out_of_memory)
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory in oneDNN; use a smaller batch");
    return cz_fail(err, status == dnnl_unimplemented ? CZ_ERR_UNSUPPORTED : CZ_ERR_DEVICE,
                   "oneDNN %d.%d failed in a matmul (%s); try another version of it",
                   dnnl_version()->major, dnnl_version()->minor, dnnl_status2str(status));
}

static dnnl_data_type_t type_of(const plan_key *key, size_t side)
{
    return side == SIDE_OUT ? dnnl_f32 : (dnnl_data_type_t)key->type;
}

#if DNNL_VERSION_MAJOR >= 3

static dnnl_status_t append_sum(dnnl_post_ops_t post_ops)
{
    return dnnl_post_ops_append_sum(post_ops, 1, 0, dnnl_data_type_undef);
}

static dnnl_status_t describe(dnnl_engine_t engine, const plan_key *key,
                              const_dnnl_primitive_attr_t attributes, dnnl_primitive_desc_t *out)
{
    dnnl_memory_desc_t sides[N_SIDES] = {0};
    dnnl_status_t status = dnnl_success;
    for (size_t i = 0; i < N_SIDES && status == dnnl_success; i++)
        status = dnnl_memory_desc_create_with_strides(&sides[i], 2, key->dims[i], type_of(key, i),
                                                      key->strides[i]);
    if (status == dnnl_success)
        status = dnnl_matmul_primitive_desc_create(out, engine, sides[SIDE_A], sides[SIDE_B], NULL,
                                                   sides[SIDE_OUT], attributes);
    for (size_t i = 0; i < N_SIDES; i++)
        dnnl_memory_desc_destroy(sides[i]);
    return status;
}

#else

static dnnl_status_t append_sum(dnnl_post_ops_t post_ops)
{
    return dnnl_post_ops_append_sum(post_ops, 1);
}

static dnnl_status_t describe(dnnl_engine_t engine, const plan_key *key,
                              const_dnnl_primitive_attr_t attributes, dnnl_primitive_desc_t *out)
{
    dnnl_memory_desc_t sides[N_SIDES];
    dnnl_matmul_desc_t op;
    dnnl_status_t status = dnnl_success;
    for (size_t i = 0; i < N_SIDES && status == dnnl_success; i++)
        status = dnnl_memory_desc_init_by_strides(&sides[i], 2, key->dims[i], type_of(key, i),
                                                  key->strides[i]);
    if (status == dnnl_success)
        status = dnnl_matmul_desc_init(&op, &sides[SIDE_A], &sides[SIDE_B], NULL, &sides[SIDE_OUT]);
    if (status == dnnl_success)
        status = dnnl_primitive_desc_create(out, &op, attributes, engine, NULL);
    return status;
}

#endif

/* The scratchpad is ours, so that threads share none and a run allocates none. */
static cz_status choose_implementation(dnnl_engine_t engine, const plan_key *key,
                                       dnnl_primitive_desc_t *out, cz_error *err)
{
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_post_ops_t post_ops = NULL;
    cz_status status;

    CZ_TRY_CLEANUP(check(dnnl_primitive_attr_create(&attributes), err));
    CZ_TRY_CLEANUP(
        check(dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user), err));
    CZ_TRY_CLEANUP(check(dnnl_post_ops_create(&post_ops), err));
    if (key->add)
        CZ_TRY_CLEANUP(check(append_sum(post_ops), err));
    CZ_TRY_CLEANUP(check(dnnl_primitive_attr_set_post_ops(attributes, post_ops), err));
    status = check(describe(engine, key, attributes, out), err);

cleanup:
    dnnl_post_ops_destroy(post_ops);
    dnnl_primitive_attr_destroy(attributes);
    return status;
}

/* oneDNN's reference code is hundreds of times slower than a matmul of widened operands. */
static bool is_reference_code(const_dnnl_primitive_desc_t description)
{
    const char *name = "";
    dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, &name);
    return strncmp(name, "ref", 3) == 0;
}

static cz_status instantiate(dnnl_engine_t engine, const_dnnl_primitive_desc_t description,
                             plan *made, cz_error *err)
{
    static const dnnl_query_t queries[N_ARGUMENTS] = {dnnl_query_src_md, dnnl_query_weights_md,
                                                      dnnl_query_dst_md, dnnl_query_scratchpad_md};
    for (size_t i = 0; i < N_ARGUMENTS; i++) {
        const void *layout = dnnl_primitive_desc_query_md(description, queries[i], 0);
        CZ_TRY(
            check(dnnl_memory_create(&made->arguments[i], layout, engine, DNNL_MEMORY_NONE), err));
        if (i == SCRATCHPAD)
            made->scratchpad_nbytes = dnnl_memory_desc_get_size(layout);
    }
    return check(dnnl_primitive_create(&made->primitive, description), err);
}

static void clear_plan(plan *old)
{
    dnnl_primitive_destroy(old->primitive);
    for (size_t i = 0; i < N_ARGUMENTS; i++)
        dnnl_memory_destroy(old->arguments[i]);
    *old = (plan){0};
}

/* A refusal of bf16 makes a plan too, so that oneDNN is asked only once. */
static cz_status make_plan(dnnl_engine_t engine, const plan_key *key, plan *made, cz_error *err)
{
    dnnl_primitive_desc_t description = NULL;
    cz_status status = choose_implementation(engine, key, &description, err);
    const bool refused =
        status == CZ_ERR_UNSUPPORTED || (status == CZ_OK && is_reference_code(description));
    if (refused && key->type != dnnl_f32)
        status = CZ_OK;
    else if (status == CZ_OK)
        status = instantiate(engine, description, made, err);
    dnnl_primitive_desc_destroy(description);

    if (status == CZ_OK)
        made->key = *key;
    else
        clear_plan(made);
    return status;
}

/* A new plan takes the place of the one that has gone unused the longest. */
static cz_status find_plan(cz_matmul *matmul, const plan_key *key, plan **out, cz_error *err)
{
    plan *found = NULL;
    plan *oldest = matmul->plans;
    for (plan *each = matmul->plans; each < matmul->plans + MAX_PLANS && !found; each++) {
        if (memcmp(&each->key, key, sizeof *key) == 0)
            found = each;
        else if (each->last_use < oldest->last_use)
            oldest = each;
    }
    if (!found) {
        found = oldest;
        clear_plan(found);
        CZ_TRY(make_plan(matmul->engine, key, found, err));
    }
    found->last_use = ++matmul->n_uses;
    *out = found;
    return CZ_OK;
}

/* oneDNN tells a layout by which stride is 1. With one stored column both could be, so a side
 * that is stored as a dense column is described as a dense row, which is the same memory. */
static void set_side(plan_key *key, size_t side, size_t n_rows, size_t n_columns, size_t stride,
                     bool transposed)
{
    if (transposed && stride == 1) {
        transposed = false;
        stride = n_columns;
    }
    key->dims[side][0] = (dnnl_dim_t)n_rows;
    key->dims[side][1] = (dnnl_dim_t)n_columns;
    key->strides[side][0] = transposed ? 1 : (dnnl_dim_t)stride;
    key->strides[side][1] = transposed ? (dnnl_dim_t)stride : 1;
}

static plan_key key_for(const cz_cpu_gemm_args *gemm, bool add)
{
    const cz_operand *a = &gemm->a;
    const cz_operand *b = &gemm->b;
    assert(a->dtype == b->dtype && (a->dtype == CZ_FP32 || a->dtype == CZ_BF16));
    plan_key key = {.type = a->dtype == CZ_BF16 ? dnnl_bf16 : dnnl_f32, .add = add};
    set_side(&key, SIDE_A, gemm->m, gemm->k, a->stride, a->transposed);
    set_side(&key, SIDE_B, gemm->k, gemm->n, b->stride, b->transposed);
    set_side(&key, SIDE_OUT, gemm->m, gemm->n, gemm->n, false);
    return key;
}

cz_status cz_matmul_run(cz_matmul *matmul, const cz_cpu_gemm_args *gemm, float *out, bool add,
                        cz_error *err)
{
    static const int names[N_ARGUMENTS] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                           DNNL_ARG_SCRATCHPAD};
    const plan_key key = key_for(gemm, add);
    plan *chosen = NULL;
    CZ_TRY(find_plan(matmul, &key, &chosen, err));
    if (!chosen->primitive)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "oneDNN has no such bf16 matmul; widen it");
    if (chosen->scratchpad_nbytes > matmul->scratchpad.nbytes) {
        cz_buffer_free(&matmul->scratchpad);
        CZ_TRY(
            cz_buffer_alloc(cz_cpu_device(), chosen->scratchpad_nbytes, &matmul->scratchpad, err));
    }

    void *data[N_ARGUMENTS] = {(void *)gemm->a.data, (void *)gemm->b.data, out,
                               matmul->scratchpad.data};
    const int n_arguments = chosen->scratchpad_nbytes > 0 ? N_ARGUMENTS : N_SIDES;
    dnnl_exec_arg_t arguments[N_ARGUMENTS];
    for (int i = 0; i < n_arguments; i++) {
        CZ_TRY(check(dnnl_memory_set_data_handle(chosen->arguments[i], data[i]), err));
        arguments[i] = (dnnl_exec_arg_t){names[i], chosen->arguments[i]};
    }
    CZ_TRY(check(dnnl_primitive_execute(chosen->primitive, matmul->stream, n_arguments, arguments),
                 err));
    return check(dnnl_stream_wait(matmul->stream), err);
}

cz_status cz_matmul_small(const cz_cpu_gemm_args *gemm, float factor, float *out, bool add,
                          cz_error *err)
{
    const cz_operand *a = &gemm->a;
    const cz_operand *b = &gemm->b;
    assert(a->dtype == CZ_FP32 && b->dtype == CZ_FP32);
    return check(dnnl_sgemm(a->transposed ? 'T' : 'N', b->transposed ? 'T' : 'N',
                            (dnnl_dim_t)gemm->m, (dnnl_dim_t)gemm->n, (dnnl_dim_t)gemm->k, factor,
                            a->data, (dnnl_dim_t)a->stride, b->data, (dnnl_dim_t)b->stride,
                            add ? 1.0F : 0.0F, out, (dnnl_dim_t)gemm->n),
                 err);
}

/* oneDNN also takes bf16 on plain AVX-512, where it emulates it more slowly than it runs fp32. */
bool cz_matmul_has_bf16(void)
{
#ifdef __x86_64__
    const unsigned needed = dnnl_cpu_isa_avx512_core_bf16;
    return ((unsigned)dnnl_get_effective_cpu_isa() & needed) == needed;
#else
    return false;
#endif
}

bool cz_matmul_has_only_avx512_bf16(void)
{
    const unsigned amx = dnnl_cpu_isa_avx512_core_amx;
    return cz_matmul_has_bf16() && ((unsigned)dnnl_get_effective_cpu_isa() & amx) != amx;
}

cz_status cz_matmul_create(cz_matmul **out, cz_error *err)
{
    cz_matmul *matmul = NULL;
    *out = NULL;
    CZ_TRY(CZ_NEW(matmul, 1, err));
    dnnl_status_t status = dnnl_engine_create(&matmul->engine, dnnl_cpu, 0);
    if (status == dnnl_success)
        status = dnnl_stream_create(&matmul->stream, matmul->engine, dnnl_stream_default_flags);
    if (status == dnnl_success)
        *out = matmul;
    else
        cz_matmul_destroy(matmul);
    return check(status, err);
}

void cz_matmul_destroy(cz_matmul *matmul)
{
    if (!matmul)
        return;
    for (size_t i = 0; i < MAX_PLANS; i++)
        clear_plan(&matmul->plans[i]);
    cz_buffer_free(&matmul->scratchpad);
    if (matmul->stream)
        dnnl_stream_destroy(matmul->stream);
    if (matmul->engine)
        dnnl_engine_destroy(matmul->engine);
    free(matmul);
}
