/* cuBLASLt's handles, algorithms and matmuls. An algorithm relies on all that its heuristic was
 * told, since a real one may. */
#include "tests/sim/elements.h" /* Before NVIDIA makes `half` a type. */

#include <cublasLt.h>

#include <algorithm>
#include <array>

#include "tests/sim/gemm.h"
#include "tests/sim/gpu.h"
#include "tests/sim/lt_descriptors.h"
#include "tests/sim/memory.h"

using namespace sim;

struct cublasLtContext {
    Gpu *gpu;
};

namespace {

constexpr size_t MAX_PROMISED_ALIGNMENT = 256;
constexpr size_t WIDEST_ACCESS_NBYTES = 16;
constexpr ptrdiff_t AUX_LEADING_MULTIPLE = 8;
constexpr int32_t N_SPLITS = 4;
constexpr ptrdiff_t DEPTH_STEP = 64;

struct Epilogue {
    cublasLtEpilogue_t name;
    bool has_bias;
    bool has_aux;
    Activation activation;
};

constexpr Epilogue EPILOGUES[] = {
    {CUBLASLT_EPILOGUE_DEFAULT, false, false, Activation::none},
    {CUBLASLT_EPILOGUE_BIAS, true, false, Activation::none},
    {CUBLASLT_EPILOGUE_GELU_BIAS, true, false, Activation::gelu},
    {CUBLASLT_EPILOGUE_GELU_AUX_BIAS, true, true, Activation::gelu},
    {CUBLASLT_EPILOGUE_DGELU, false, true, Activation::gelu_slope},
};

/* What the descriptors say. The matmul lacks its scalars, context and A, B, C and D's data. */
struct Problem {
    Gemm gemm;
    Epilogue epilogue;

    std::array<Matrices, N_OPERANDS> operands() const
    {
        return {gemm.a, gemm.b, gemm.c, gemm.d};
    }

    /* Types, transposes and epilogue. */
    std::array<uint8_t, 5> kind() const
    {
        return {static_cast<uint8_t>(gemm.a.type), static_cast<uint8_t>(gemm.d.type),
                gemm.a.is_transposed, gemm.b.is_transposed, static_cast<uint8_t>(epilogue.name)};
    }

    std::array<int32_t, 3> sizes() const
    {
        return {static_cast<int32_t>(gemm.d.n_rows), static_cast<int32_t>(gemm.d.n_columns),
                static_cast<int32_t>(gemm.depth)};
    }
};

/* Alignments are in bytes. */
struct Algorithm {
    static constexpr char NAME[] = "algorithm";

    uint64_t workspace_nbytes;
    std::array<int32_t, 3> sizes;
    std::array<uint8_t, 5> kind;
    bool sums_in_output_type;
    uint8_t n_splits;
    uint16_t pointer_alignments[N_OPERANDS];
    uint16_t column_alignments[N_OPERANDS];
    uint16_t bias_alignment;
    uint16_t aux_alignment;
};

/* The largest power of two that divides both. */
uint16_t alignment_of(size_t nbytes, size_t limit)
{
    const size_t bits = nbytes | limit;
    return static_cast<uint16_t>(bits & ~(bits - 1));
}

uint16_t alignment_of(const void *pointer, size_t limit)
{
    return alignment_of(reinterpret_cast<uintptr_t>(pointer), limit);
}

/* Of each column's start and length: it bounds the width of a kernel's accesses. */
uint16_t column_alignment(const Matrices &matrix, size_t limit)
{
    const auto numel = static_cast<size_t>(matrix.leading | matrix.n_rows);
    return alignment_of(numel * nbytes_of(matrix.type), limit);
}

Matrices matrix_of(cublasLtMatrixLayout_t opaque, int32_t operation)
{
    const auto [type, n_rows, n_columns, leading] = unseal<Layout>(opaque);
    return {nullptr, type, n_rows, n_columns, leading, 0, operation != CUBLAS_OP_N};
}

bool has_shape(const Matrices &matrix, ptrdiff_t n_rows, ptrdiff_t n_columns)
{
    if (matrix.is_transposed)
        std::swap(n_rows, n_columns);
    return matrix.n_rows == n_rows && matrix.n_columns == n_columns;
}

cublasStatus_t check_shapes(const Gemm &gemm)
{
    const ptrdiff_t m = gemm.d.n_rows;
    const ptrdiff_t n = gemm.d.n_columns;
    const ptrdiff_t k = gemm.depth;
    if (!has_shape(gemm.a, m, k) || !has_shape(gemm.b, k, n) || !has_shape(gemm.c, m, n))
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "the layouts' shapes do not agree");
    if (std::min({m, n, k}) == 0 || std::max({m, n, k}) > INT32_MAX)
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED,
                           "only sizes from 1 to 2^31 - 1 are simulated for cuBLASLt");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t add_epilogue(const Operation &operation, Problem &problem)
{
    const auto is_named = [&](const Epilogue &known) { return known.name == operation.epilogue; };
    const Epilogue *epilogue = std::find_if(std::begin(EPILOGUES), std::end(EPILOGUES), is_named);
    if (epilogue == std::end(EPILOGUES))
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, "this epilogue is not simulated");
    problem.epilogue = *epilogue;

    Gemm &gemm = problem.gemm;
    const Matrices &d = gemm.d;
    gemm.activation = epilogue->activation;
    if (epilogue->has_bias) {
        if (operation.bias_type != -1 && operation.bias_type != static_cast<int32_t>(d.type))
            return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "a bias must have the type of D");
        gemm.bias = {operation.bias, d.type, d.n_rows, 1, d.n_rows, 0, false};
    }
    if (epilogue->has_aux) {
        const ptrdiff_t leading = operation.aux_leading;
        if (leading < d.n_rows || leading % AUX_LEADING_MULTIPLE != 0)
            return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE,
                               "the auxiliary leading dimension must be a multiple of 8, and "
                               "at least the rows of D");
        gemm.aux = {operation.aux, d.type, d.n_rows, d.n_columns, leading, 0, false};
    }
    return CUBLAS_STATUS_SUCCESS;
}

using Layouts = std::array<cublasLtMatrixLayout_t, N_OPERANDS>;

cublasStatus_t read_problem(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor,
                            const Layouts &layouts, Problem &problem)
{
    if (handle == nullptr)
        return refuse_gemm(CUBLAS_STATUS_NOT_INITIALIZED, "the handle is null");
    const auto operation = unseal<Operation>(descriptor);
    for (const int32_t transpose : {operation.transa, operation.transb}) {
        if (transpose < CUBLAS_OP_N || transpose > CUBLAS_OP_C)
            return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "a transpose is unknown");
    }
    Gemm &gemm = problem.gemm;
    gemm.a = matrix_of(layouts[0], operation.transa);
    gemm.b = matrix_of(layouts[1], operation.transb);
    gemm.c = matrix_of(layouts[2], CUBLAS_OP_N);
    gemm.d = matrix_of(layouts[3], CUBLAS_OP_N);
    gemm.depth = gemm.a.is_transposed ? gemm.a.n_rows : gemm.a.n_columns;
    gemm.n_items = 1;
    if (const cublasStatus_t status = check_gemm(gemm, operation.compute_type))
        return status;
    if (const cublasStatus_t status = check_shapes(gemm))
        return status;
    return add_epilogue(operation, problem);
}

Algorithm choose_algorithm(const Problem &problem, const Preference &preference)
{
    const uint32_t narrow_schemes =
        CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
    Algorithm algorithm = {};
    algorithm.workspace_nbytes = preference.workspace_nbytes;
    algorithm.sizes = problem.sizes();
    algorithm.kind = problem.kind();
    algorithm.sums_in_output_type = (preference.reduction_schemes & narrow_schemes) != 0;
    algorithm.n_splits = preference.reduction_schemes != 0 ? N_SPLITS : 1;
    const auto operands = problem.operands();
    for (size_t i = 0; i < N_OPERANDS; i++) {
        const uint16_t promised = alignment_of(preference.alignments[i], MAX_PROMISED_ALIGNMENT);
        algorithm.pointer_alignments[i] = promised;
        algorithm.column_alignments[i] =
            column_alignment(operands[i], alignment_of(promised, WIDEST_ACCESS_NBYTES));
    }
    /* These two have no preference: the heuristic goes by the pointers in the descriptor. */
    algorithm.bias_alignment = alignment_of(problem.gemm.bias.data, WIDEST_ACCESS_NBYTES);
    algorithm.aux_alignment = alignment_of(problem.gemm.aux.data, WIDEST_ACCESS_NBYTES);
    return algorithm;
}

cublasStatus_t check_kind(const Algorithm &algorithm, const Problem &problem)
{
    if (algorithm.kind != problem.kind())
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE,
                           "the algorithm is for other types, transposes or another epilogue");
    return CUBLAS_STATUS_SUCCESS;
}

bool takes_sizes(const Algorithm &algorithm, const Problem &problem)
{
    const auto operands = problem.operands();
    for (size_t i = 0; i < N_OPERANDS; i++) {
        if (column_alignment(operands[i], WIDEST_ACCESS_NBYTES) < algorithm.column_alignments[i])
            return false;
    }
    return lt_refusal() != LtRefusal::other_sizes || algorithm.sizes == problem.sizes();
}

bool is_aligned(const void *pointer, size_t alignment)
{
    return reinterpret_cast<uintptr_t>(pointer) % alignment == 0;
}

const char *invalid_buffers(const Algorithm &algorithm, const Problem &problem)
{
    const Gemm &gemm = problem.gemm;
    const GemmContext &context = gemm.context;
    if ((problem.epilogue.has_bias && gemm.bias.data == nullptr) ||
        (problem.epilogue.has_aux && gemm.aux.data == nullptr))
        return "the epilogue's bias or auxiliary pointer is null";
    if (gemm.c.data == gemm.d.data && gemm.c.leading != gemm.d.leading)
        return "C and D in one place must share a leading dimension";
    if (!is_aligned(context.workspace, WORKSPACE_ALIGNMENT))
        return "a workspace is aligned to 256 bytes";
    if ((context.workspace == nullptr ? 0 : context.workspace_nbytes) < algorithm.workspace_nbytes)
        return "the workspace is smaller than the preference promised";
    return nullptr;
}

const char *unsupported_use(const Algorithm &algorithm, const Problem &problem)
{
    if (!takes_sizes(algorithm, problem))
        return "the algorithm does not take these sizes, as cublasLtMatmulAlgoCheck would say";
    const auto operands = problem.operands();
    for (size_t i = 0; i < N_OPERANDS; i++) {
        if (!is_aligned(operands[i].data, algorithm.pointer_alignments[i]))
            return "A, B, C or D is less aligned than the preference promised";
    }
    if (!is_aligned(problem.gemm.bias.data, algorithm.bias_alignment) ||
        !is_aligned(problem.gemm.aux.data, algorithm.aux_alignment))
        return "the bias or auxiliary pointer is less aligned than the one that the heuristic saw";
    return nullptr;
}

/* A fault of cuBLAS 12.8 and 13.1: see facebookexperimental/triton, pull request 2767. */
ptrdiff_t count_lost_terms(const Algorithm &algorithm, ptrdiff_t depth)
{
    const ptrdiff_t n_steps = depth / DEPTH_STEP;
    const ptrdiff_t end = depth % DEPTH_STEP;
    return n_steps > 0 && n_steps % algorithm.n_splits == 0 && end < algorithm.n_splits ? end : 0;
}

void describe(const Algorithm &algorithm, cublasLtMatmulHeuristicResult_t &result)
{
    result.workspaceSize = algorithm.workspace_nbytes;
    result.state = CUBLAS_STATUS_SUCCESS;
    result.wavesCount = 1;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    if (gpu.error != cudaSuccess)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *lightHandle = new cublasLtContext{&gpu};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    if (lightHandle == nullptr)
        return refuse_gemm(CUBLAS_STATUS_NOT_INITIALIZED, "the handle is null");
    Lock held = lock();
    finish_all(held, *lightHandle->gpu);
    delete lightHandle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount)
{
    *returnAlgoCount = 0;
    Problem problem = {};
    const Layouts layouts = {Adesc, Bdesc, Cdesc, Ddesc};
    if (const cublasStatus_t status = read_problem(lightHandle, operationDesc, layouts, problem))
        return status;
    if (requestedAlgoCount <= 0)
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "no algorithm is asked for");
    count_one(lightHandle->gpu->index, &cz_sim_counters::n_heuristics);

    /* The real one has both of these ways to find nothing. */
    const LtRefusal refusal = lt_refusal();
    if (refusal == LtRefusal::everything)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (refusal == LtRefusal::epilogues && problem.epilogue.name != CUBLASLT_EPILOGUE_DEFAULT)
        return CUBLAS_STATUS_SUCCESS;

    const Algorithm algorithm = choose_algorithm(problem, unseal<Preference>(preference));
    cublasLtMatmulHeuristicResult_t &result = heuristicResultsArray[0];
    result = {};
    seal(&result.algo, algorithm);
    describe(algorithm, result);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t lightHandle,
                                       cublasLtMatmulDesc_t operationDesc,
                                       cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                       cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                       const cublasLtMatmulAlgo_t *algo,
                                       cublasLtMatmulHeuristicResult_t *result)
{
    Problem problem = {};
    const Layouts layouts = {Adesc, Bdesc, Cdesc, Ddesc};
    if (const cublasStatus_t status = read_problem(lightHandle, operationDesc, layouts, problem))
        return status;
    const auto algorithm = unseal<Algorithm>(algo);
    if (const cublasStatus_t status = check_kind(algorithm, problem))
        return status;
    if (!takes_sizes(algorithm, problem))
        return CUBLAS_STATUS_NOT_SUPPORTED; /* It is a fair question, so there is no complaint. */
    describe(algorithm, *result);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t attr,
                                                    void *buf, size_t sizeInBytes,
                                                    size_t *sizeWritten)
{
    if (attr != CUBLASLT_ALGO_CONFIG_SPLITK_NUM || sizeInBytes != sizeof(int32_t))
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE,
                           "only an algorithm's SPLITK_NUM is simulated, which is an int32_t");
    *static_cast<int32_t *>(buf) = unseal<Algorithm>(algo).n_splits;
    *sizeWritten = sizeInBytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc,
                              const void *B, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream)
{
    Problem problem = {};
    const Layouts layouts = {Adesc, Bdesc, Cdesc, Ddesc};
    if (const cublasStatus_t status = read_problem(lightHandle, computeDesc, layouts, problem))
        return status;
    const auto algorithm = unseal<Algorithm>(algo);
    if (const cublasStatus_t status = check_kind(algorithm, problem))
        return status;

    Gemm &gemm = problem.gemm;
    gemm.a.data = A;
    gemm.b.data = B;
    gemm.c.data = C;
    gemm.d.data = D;
    gemm.alpha = *static_cast<const float *>(alpha);
    gemm.beta = *static_cast<const float *>(beta);
    gemm.n_lost_terms = count_lost_terms(algorithm, gemm.depth);
    gemm.context = {lightHandle->gpu, stream, workspace, workspaceSizeInBytes,
                    algorithm.sums_in_output_type};
    if (const char *rule = invalid_buffers(algorithm, problem))
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, rule);
    if (const char *rule = unsupported_use(algorithm, problem))
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, rule);
    return queue_gemm(gemm);
}
