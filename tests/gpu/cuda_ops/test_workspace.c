/* The ops take the memory that was planned, and their bits do not depend on it. */
#include "tests/gpu/cuda_ops/rig.h"

static const cz_op_sizes reference_job = {
    .n_tokens = 560,
    .row_length = 560,
    .width = 2560,
    .n_heads = 20,
    .n_kv_heads = 20,
    .head_width = 128,
    .vocab_size = 28896,
    .n_positions = 1024,
    .n_targets = 560,
    .rounds_head = true,
};

static const cz_op_sizes small_job = {600, 300, 64, 4, 16, 5000, 300, 4, .n_targets = 600};

/* A device that keeps account of what it hands out. */
static struct {
    const cz_device *real;
    size_t held_nbytes;
    size_t limit_nbytes;
} account;

static cz_status counted_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    if (account.held_nbytes + nbytes > account.limit_nbytes)
        return cz_fail(err, CZ_ERR_MEMORY, "past the limit");
    CZ_TRY(account.real->alloc(context, nbytes, out, err));
    account.held_nbytes += nbytes;
    return CZ_OK;
}

static void counted_free(void *context, void *memory, size_t nbytes)
{
    account.real->free(context, memory, nbytes);
    account.held_nbytes -= nbytes;
}

static cz_ops create_counted_ops(const cz_gpu *gpu, cz_dtype dtype, size_t limit_nbytes)
{
    static cz_device device;
    device = *gpu->device;
    device.alloc = counted_alloc;
    device.free = counted_free;
    account.real = gpu->device;
    account.limit_nbytes = limit_nbytes;
    return create_ops(&(cz_gpu){.module = gpu->module, .device = &device, .info = gpu->info},
                      dtype);
}

static size_t planned_nbytes(cz_dtype dtype, const cz_op_sizes *sizes)
{
    const cz_ops outline = cz_gpu_ops_outline(dtype);
    return outline.workspace_nbytes(outline.context, sizes);
}

static void the_outline_says_what_is_reserved(void **state)
{
    static const cz_dtype dtypes[] = {CZ_FP32, CZ_FP16};
    const cz_op_sizes tiny_job = {1, 1, 1, 1, 1, 1, 1, 1, .n_targets = 1};
    for (size_t i = 0; i < CZ_LENGTH(dtypes); i++) {
        const size_t nbytes = planned_nbytes(dtypes[i], &small_job);
        cz_ops ops = create_counted_ops(*state, dtypes[i], nbytes);
        assert_int_equal(ops.activation_dtype, cz_gpu_ops_outline(dtypes[i]).activation_dtype);
        assert_int_equal(ops.workspace_nbytes(ops.context, &small_job), nbytes);
        assert_ok(ops.reserve(ops.context, &tiny_job, &err));
        assert_int_equal(account.held_nbytes, planned_nbytes(dtypes[i], &tiny_job));
        assert_ok(ops.reserve(ops.context, &small_job, &err));
        assert_ok(ops.reserve(ops.context, &tiny_job, &err));
        assert_int_equal(account.held_nbytes, nbytes);
        cz_ops_destroy(&ops);
        assert_int_equal(account.held_nbytes, 0);
    }
}

static void lack_of_memory_does_no_harm(void **state)
{
    const trial_shape shape = {{20, 9}, 16, 2, 8, .vocab_size = 30};
    cz_ops ops = create_counted_ops(*state, CZ_FP16, 64 * CZ_MIB);
    const uint64_t digest = run_trial(&ops, try_head, &shape, 0);
    assert_fails(ops.reserve(ops.context, &reference_job, &err), CZ_ERR_MEMORY, "past the limit");
    assert_int_equal(run_trial(&ops, try_head, &shape, 0), digest);
    cz_ops_destroy(&ops);
}

/* The head's logits are most of it, so the length of the rows and their number hardly count. */
static void the_workspace_is_bounded(void **state)
{
    (void)state;
    assert_true(planned_nbytes(CZ_FP16, &reference_job) < 160 * CZ_MIB);
    cz_op_sizes llama = {65536, 65536, 4096, 32, 128, 128256, 0, 8, .n_targets = 65536};
    const size_t target_nbytes = (128256 + 4096) * (size_t)6;
    assert_true(planned_nbytes(CZ_BF16, &llama) < 2048 * target_nbytes + 40 * CZ_MIB);
    llama.max_chunk = 256;
    assert_true(planned_nbytes(CZ_BF16, &llama) < 230 * CZ_MIB);
    llama.rounds_head = true;
    assert_true(planned_nbytes(CZ_BF16, &llama) < 230 * CZ_MIB + 128256 * 4096 * sizeof(float));
    llama.n_targets = 0;
    assert_true(planned_nbytes(CZ_BF16, &llama) < 90 * CZ_MIB);
}

/* The trials' sizes are too small for an adapter to need the most. */
static void adapt_a_wide_layer(trial *test)
{
    const size_t n_tokens = test->tokens.n_tokens;
    const size_t in_width = 1 << 15;
    const cz_ops *ops = test->ops;
    const size_t plain_nbytes = ops->workspace_nbytes(ops->context, &test->sizes);
    test->sizes.adapter_in_width = in_width;
    assert_true(ops->workspace_nbytes(ops->context, &test->sizes) > plain_nbytes);
    assert_ok(ops->reserve(ops->context, &test->sizes, &err));

    void *weight = constant_tensor(test, in_width, CZ_FP32, 1).data;
    const cz_linear_op op = {
        .in_width = in_width,
        .out_width = 1,
        .weight = weight,
        .adapter =
            {.rank = 1, .scale = 1, .dropout = {0.5, 0}, .a = weight, .b = weight, .low_stride = 1},
    };
    void *grad_out = constant_tensor(test, n_tokens, CZ_FP32, 1).data;
    const tensor grad_in = blank_tensor(test, n_tokens * in_width, CZ_FP32);
    const cz_linear_grads grads = {.out = grad_out,
                                   .sum = grad_out,
                                   .in = grad_in.data,
                                   .low = blank_tensor(test, n_tokens, CZ_FP32).data};
    assert_ok(ops->linear_backward(ops->context, &test->tokens, &op, &grads, 1, &err));
    const double *values = read_tensor(test, &grad_in);
    for (size_t i = 0; i < grad_in.numel; i++)
        assert_true(values[i] == 1 || values[i] == 3);
}

static void an_adapter_gets_its_room(void **state)
{
    const trial_shape shape = {{33}, 1, 1, 1, .vocab_size = 1};
    cz_ops ops = create_ops(*state, CZ_FP32);
    run_trial(&ops, adapt_a_wide_layer, &shape, 0);
    cz_ops_destroy(&ops);
}

/* A plan is made for the largest batch, so no smaller one may need more. */
static void smaller_batches_need_no_more(void **state)
{
    (void)state;
    cz_op_sizes sizes = reference_job;
    for (size_t n_rows = 1; n_rows <= 16; n_rows *= 2) {
        size_t last_nbytes = 0;
        for (sizes.row_length = 1; sizes.row_length <= 4096; sizes.row_length++) {
            sizes.n_tokens = sizes.n_targets = n_rows * sizes.row_length;
            const size_t nbytes = planned_nbytes(CZ_FP16, &sizes);
            assert_true(nbytes >= last_nbytes);
            last_nbytes = nbytes;
        }
    }
}

static void bits_repeat_in_any_workspace(void **state)
{
    static op_check *const checks[] = {
        try_embedding, try_norm, try_linear, try_strided_linear, try_gate,     try_rotary,
        try_attention, try_pool, try_head,   try_siblings,       try_head_norm};
    const trial_shape shape = {{70, 3, 1, 2, 41}, 43, 3, 10, .vocab_size = 21};
    cz_ops roomy = create_ops(*state, CZ_FP32);
    assert_ok(roomy.reserve(roomy.context, &small_job, &err));
    for (size_t i = 0; i < CZ_LENGTH(checks); i++) {
        cz_ops fresh = create_ops(*state, CZ_FP32);
        const uint64_t digest = run_trial(&fresh, checks[i], &shape, 7);
        cz_ops_destroy(&fresh);
        assert_int_equal(run_trial(&roomy, checks[i], &shape, 7), digest);
    }
    cz_ops_destroy(&roomy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_outline_says_what_is_reserved),
        cmocka_unit_test(lack_of_memory_does_no_harm),
        cmocka_unit_test(the_workspace_is_bounded),
        cmocka_unit_test(an_adapter_gets_its_room),
        cmocka_unit_test(smaller_batches_need_no_more),
        cmocka_unit_test(bits_repeat_in_any_workspace),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
