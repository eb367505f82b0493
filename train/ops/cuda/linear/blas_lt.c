/* A matmul's algorithm is the first that cuBLASLt's heuristic names, so it is a function of the
 * matmul's form and runs repeat. Asking is slow, and rows of any length would ask at every step: so
 * the count of tokens is rounded up for the question, and the answer is kept. */
#include "train/ops/cuda/linear/blas_lt.h"

#include "core/memory.h"

#define ALIGNMENT_NBYTES 16 /* What the fast kernels need. It is all that they are promised. */
#define MIN_TOKEN_MULTIPLE ((size_t)32)
#define COUNTS_PER_OCTAVE 16

/* Half of this holds a model's forms at all counts up to 32,768. Past half, it starts afresh. */
#define CACHE_LENGTH ((size_t)8192)

/* All that the choice of an algorithm depends on. */
typedef struct gemm_form {
    size_t m;
    size_t n;
    size_t k;
    size_t strides[3];
    size_t transposed[2];
    size_t out_dtype;
    size_t epilogue;
    size_t may_split; /* Split-K: ranges of `k` are summed side by side. */
} gemm_form;

typedef struct cz_algorithm {
    gemm_form form; /* With an `m` of 0 in a free place. */
    bool exists;
    cublasLtMatmulAlgo_t choice;
    int32_t n_splits;
    size_t checked_tokens; /* The count that it was last checked for, and whether it takes that. */
    bool takes_them;
} cz_algorithm;

typedef struct description {
    cublasLtMatmulDescOpaque_t matmul;
    cublasLtMatrixLayoutOpaque_t a;
    cublasLtMatrixLayoutOpaque_t b;
    cublasLtMatrixLayoutOpaque_t out;
    cublasStatus_t code; /* The first failure in making it. */
} description;

static bool is_aligned(const void *data, size_t stride, cz_dtype dtype)
{
    return ((uintptr_t)data | stride * cz_dtype_nbytes(dtype)) % ALIGNMENT_NBYTES == 0;
}

/* The output's lines must also end at such an address. */
static bool suits(const cz_ops_context *gpu, const cz_gemm *gemm, const cz_epilogue *epilogue)
{
    const cz_dtype dtype = gemm->out.dtype;
    return is_aligned(gemm->a.data, gemm->a.stride, gpu->dtype) &&
           is_aligned(gemm->b.data, gemm->b.stride, gpu->dtype) &&
           is_aligned(gemm->out.data, gemm->out.stride, dtype) &&
           is_aligned(NULL, gemm->n, dtype) && is_aligned(epilogue->bias, 0, dtype) &&
           is_aligned(epilogue->addend, 0, dtype) && is_aligned(epilogue->sums, 0, dtype);
}

static cublasLtEpilogue_t kind_of(const cz_epilogue *epilogue)
{
    if (epilogue->gelu == CZ_GELU_BACKWARD)
        return CUBLASLT_EPILOGUE_DGELU;
    if (epilogue->gelu == CZ_GELU_FORWARD)
        return epilogue->sums ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS;
    return epilogue->bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

static gemm_form form_of(const cz_gemm *gemm, const cz_epilogue *epilogue)
{
    return (gemm_form){gemm->m,
                       gemm->n,
                       gemm->k,
                       {gemm->a.stride, gemm->b.stride, gemm->out.stride},
                       {gemm->a.transposed, gemm->b.transposed},
                       gemm->out.dtype,
                       kind_of(epilogue),
                       true};
}

/* A matmul with `a` transposed sums over the tokens, and any other has a line for each. */
static size_t *tokens_of(gemm_form *form)
{
    return form->transposed[0] ? &form->k : &form->m;
}

static size_t round_tokens(size_t n_tokens)
{
    size_t multiple = MIN_TOKEN_MULTIPLE;
    while (2 * COUNTS_PER_OCTAVE * multiple <= n_tokens)
        multiple *= 2;
    return cz_round_up(n_tokens, multiple);
}

static void note(cublasStatus_t *first, cublasStatus_t code)
{
    *first = *first == CUBLAS_STATUS_SUCCESS ? code : *first;
}

static void set(description *d, cublasLtMatmulDescAttributes_t key, const void *value,
                size_t nbytes)
{
    note(&d->code, cz_cublas.LtMatmulDescSetAttribute(&d->matmul, key, value, nbytes));
}

/* Of our [n_rows, n_columns], which cuBLAS sees transposed. */
static cublasStatus_t lay_out(cublasLtMatrixLayout_t layout, cz_dtype dtype, size_t n_rows,
                              size_t n_columns, size_t stride, bool transposed)
{
    return cz_cublas.LtMatrixLayoutInit_internal(layout, sizeof *layout, cz_blas_type(dtype),
                                                 transposed ? n_rows : n_columns,
                                                 transposed ? n_columns : n_rows, (int64_t)stride);
}

static void describe(description *d, cz_dtype dtype, const gemm_form *form, const void *bias,
                     const void *sums)
{
    const cublasOperation_t first = cz_blas_operation(form->transposed[1]);
    const cublasOperation_t second = cz_blas_operation(form->transposed[0]);
    const cublasLtEpilogue_t epilogue = (cublasLtEpilogue_t)form->epilogue;
    const int64_t sums_stride = (int64_t)form->strides[2];
    d->code = cz_cublas.LtMatmulDescInit_internal(&d->matmul, sizeof d->matmul, CUBLAS_COMPUTE_32F,
                                                  CUDA_R_32F);
    set(d, CUBLASLT_MATMUL_DESC_TRANSA, &first, sizeof first);
    set(d, CUBLASLT_MATMUL_DESC_TRANSB, &second, sizeof second);
    set(d, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue);
    if (bias) {
        const cudaDataType type = cz_blas_type((cz_dtype)form->out_dtype);
        set(d, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias);
        set(d, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, &type, sizeof type);
    }
    if (sums) {
        set(d, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, &sums, sizeof sums);
        set(d, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &sums_stride, sizeof sums_stride);
    }
    note(&d->code, lay_out(&d->a, dtype, form->m, form->k, form->strides[0], form->transposed[0]));
    note(&d->code, lay_out(&d->b, dtype, form->k, form->n, form->strides[1], form->transposed[1]));
    note(&d->code,
         lay_out(&d->out, (cz_dtype)form->out_dtype, form->m, form->n, form->strides[2], false));
}

/* Partial sums stay in fp32. */
static cublasStatus_t state_preference(cublasLtMatmulPreference_t preference, bool may_split)
{
    const struct {
        cublasLtMatmulPreferenceAttributes_t key;
        uint32_t value;
    } wishes[] = {
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, ALIGNMENT_NBYTES},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, ALIGNMENT_NBYTES},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, ALIGNMENT_NBYTES},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, ALIGNMENT_NBYTES},
    };
    const uint64_t room = CZ_BLAS_NBYTES;
    cublasStatus_t code = cz_cublas.LtMatmulPreferenceInit_internal(preference, sizeof *preference);
    note(&code, cz_cublas.LtMatmulPreferenceSetAttribute(
                    preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room, sizeof room));
    for (size_t i = 0; i < CZ_LENGTH(wishes); i++)
        note(&code, cz_cublas.LtMatmulPreferenceSetAttribute(preference, wishes[i].key,
                                                             &wishes[i].value, sizeof(uint32_t)));
    return code;
}

/* The heuristic goes by the alignment of the epilogue's arrays, so it is shown the least. */
static cz_algorithm choose(const cz_ops_context *gpu, gemm_form form, const cz_epilogue *epilogue)
{
    const char *array = (char *)gpu->workspace.data + ALIGNMENT_NBYTES;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulHeuristicResult_t result = {0};
    description d;
    int count = 0;
    describe(&d, gpu->dtype, &form, epilogue->bias ? array : NULL, epilogue->sums ? array : NULL);
    note(&d.code, state_preference(&preference, form.may_split));
    if (d.code == CUBLAS_STATUS_SUCCESS)
        d.code = cz_cublas.LtMatmulAlgoGetHeuristic(gpu->blas->lt, &d.matmul, &d.b, &d.a, &d.out,
                                                    &d.out, &preference, 1, &result, &count);
    cz_algorithm chosen = {form, .choice = result.algo, .checked_tokens = *tokens_of(&form)};
    size_t nbytes = 0;
    chosen.exists = chosen.takes_them =
        d.code == CUBLAS_STATUS_SUCCESS && count > 0 &&
        cz_cublas.LtMatmulAlgoConfigGetAttribute(&result.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                 &chosen.n_splits, sizeof chosen.n_splits,
                                                 &nbytes) == CUBLAS_STATUS_SUCCESS;
    return chosen;
}

cz_status cz_lt_create_cache(cz_algorithm **out, cz_error *err)
{
    return CZ_NEW(*out, CACHE_LENGTH, err);
}

static cz_algorithm *look_up(const cz_ops_context *gpu, const gemm_form *form,
                             const cz_epilogue *epilogue)
{
    struct cz_blas *blas = gpu->blas;
    if (blas->n_algorithms == CACHE_LENGTH / 2) {
        memset(blas->algorithms, 0, CACHE_LENGTH * sizeof *blas->algorithms);
        blas->n_algorithms = 0;
    }
    for (uint64_t place = cz_hash_bytes(0, form, sizeof *form);; place++) {
        cz_algorithm *algorithm = &blas->algorithms[place % CACHE_LENGTH];
        if (algorithm->form.m == 0) {
            *algorithm = choose(gpu, *form, epilogue);
            blas->n_algorithms++;
        }
        if (memcmp(&algorithm->form, form, sizeof *form) == 0)
            return algorithm;
    }
}

static bool takes(const cz_ops_context *gpu, cz_algorithm *algorithm, description *d,
                  size_t n_tokens)
{
    if (algorithm->exists && algorithm->checked_tokens != n_tokens) {
        cublasLtMatmulHeuristicResult_t result = {0};
        const cublasStatus_t code = cz_cublas.LtMatmulAlgoCheck(
            gpu->blas->lt, &d->matmul, &d->b, &d->a, &d->out, &d->out, &algorithm->choice, &result);
        algorithm->checked_tokens = n_tokens;
        algorithm->takes_them =
            code == CUBLAS_STATUS_SUCCESS && result.workspaceSize <= CZ_BLAS_NBYTES;
    }
    return algorithm->takes_them;
}

/* See CZ_DEPTH_MULTIPLE. */
static bool may_lose_end(const cz_algorithm *algorithm, size_t depth)
{
    const int32_t end = (int32_t)(depth % CZ_DEPTH_MULTIPLE);
    return end > 0 && end < algorithm->n_splits;
}

/* NULL if there is none. */
static const cublasLtMatmulAlgo_t *find_algorithm(const cz_ops_context *gpu, gemm_form form,
                                                  const cz_epilogue *epilogue, description *d)
{
    const size_t n_tokens = *tokens_of(&form);
    const size_t depth = form.k;
    const size_t counts[] = {round_tokens(n_tokens), n_tokens};
    for (size_t i = 0; i < CZ_LENGTH(counts); i++) {
        *tokens_of(&form) = counts[i];
        cz_algorithm *algorithm = look_up(gpu, &form, epilogue);
        if (may_lose_end(algorithm, depth)) {
            form.may_split = false;
            algorithm = look_up(gpu, &form, epilogue);
        }
        if (!may_lose_end(algorithm, depth) && takes(gpu, algorithm, d, n_tokens))
            return &algorithm->choice;
    }
    return NULL;
}

cz_status cz_lt_multiply(const cz_ops_context *gpu, const cz_gemm *gemm, float factor,
                         const cz_epilogue *epilogue, bool *is_done, cz_error *err)
{
    const gemm_form form = form_of(gemm, epilogue);
    description d;
    *is_done = false;
    if (!suits(gpu, gemm, epilogue))
        return CZ_OK;
    describe(&d, gpu->dtype, &form, epilogue->bias, epilogue->sums);
    CZ_TRY(cz_blas_check(gpu, d.code, "describing a matmul", err));
    const cublasLtMatmulAlgo_t *algorithm = find_algorithm(gpu, form, epilogue, &d);
    if (!algorithm)
        return CZ_OK;

    const float kept = gemm->out.add || epilogue->addend ? 1 : 0;
    const cublasStatus_t code = cz_cublas.LtMatmul(
        gpu->blas->lt, &d.matmul, &factor, gemm->b.data, &d.b, gemm->a.data, &d.a, &kept,
        epilogue->addend ? epilogue->addend : gemm->out.data, &d.out, gemm->out.data, &d.out,
        algorithm, gpu->workspace.data, CZ_BLAS_NBYTES, cz_cuda_stream(gpu->device->stream));
    /* By its header, an algorithm that has passed the check may still be refused. */
    *is_done = code != CUBLAS_STATUS_NOT_SUPPORTED;
    return *is_done ? cz_blas_check(gpu, code, "a matmul", err) : CZ_OK;
}
