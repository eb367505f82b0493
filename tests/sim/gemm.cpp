#include "tests/sim/elements.h" /* Before NVIDIA makes `half` a type. */

#include "tests/sim/gemm.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/sim/memory.h"

namespace sim {
namespace {

constexpr size_t SPOILED_WORKSPACE_NBYTES = 4096;

/* GELU's tanh form is x (1 + tanh(SCALE (x + CUBIC x^3))) / 2. */
constexpr float GELU_SCALE = 0.7978845608F;
constexpr float GELU_CUBIC = 0.044715F;

float gelu_tanh(float x)
{
    return std::tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}

float gelu(float x)
{
    return x * (1 + gelu_tanh(x)) / 2;
}

float gelu_slope(float x)
{
    const float t = gelu_tanh(x);
    const float inner_slope = GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x);
    return (1 + t + x * (1 - t * t) * inner_slope) / 2;
}

float read(const Matrices &matrices, ptrdiff_t item, ptrdiff_t row, ptrdiff_t column)
{
    return load(matrices.data, matrices.offset(item, row, column), matrices.type);
}

void write(const Matrices &matrices, ptrdiff_t item, ptrdiff_t row, ptrdiff_t column, float value)
{
    store(const_cast<void *>(matrices.data), matrices.offset(item, row, column), matrices.type,
          value);
}

/* One matrix as the matmul sees it, without gaps. */
void widen(const Matrices &matrices, ptrdiff_t item, float *dense)
{
    const ptrdiff_t row_step = matrices.is_transposed ? matrices.n_columns : 1;
    const ptrdiff_t column_step = matrices.is_transposed ? 1 : matrices.n_rows;
    for (ptrdiff_t column = 0; column < matrices.n_columns; column++) {
        for (ptrdiff_t row = 0; row < matrices.n_rows; row++)
            dense[row * row_step + column * column_step] = read(matrices, item, row, column);
    }
}

/* Adds the terms from `first` to `last` to a column of sums. */
void add_terms(float *__restrict sums, ptrdiff_t n_rows, const float *dense_a,
               const float *b_column, ptrdiff_t first, ptrdiff_t last)
{
    for (ptrdiff_t i = first; i < last; i++) {
        for (ptrdiff_t row = 0; row < n_rows; row++)
            sums[row] += dense_a[i * n_rows + row] * b_column[i];
    }
}

/* In two halves, as a GPU may split the depth. */
void sum_column(const Gemm &gemm, const float *dense_a, const float *b_column,
                std::vector<float> &sums)
{
    const ptrdiff_t middle = gemm.depth / 2;
    std::fill(sums.begin(), sums.end(), 0.0F);
    add_terms(sums.data(), gemm.d.n_rows, dense_a, b_column, 0, middle);
    if (gemm.context.sums_in_output_type) {
        for (float &sum : sums)
            sum = rounded(sum, gemm.d.type);
    }
    add_terms(sums.data(), gemm.d.n_rows, dense_a, b_column, middle,
              gemm.depth - gemm.n_lost_terms);
}

void store_column(const Gemm &gemm, ptrdiff_t item, ptrdiff_t column, const float *sums)
{
    for (ptrdiff_t row = 0; row < gemm.d.n_rows; row++) {
        const float kept = gemm.beta == 0 ? 0 : gemm.beta * read(gemm.c, item, row, column);
        float value = gemm.alpha * sums[row] + kept;
        if (gemm.bias.data != nullptr)
            value += read(gemm.bias, 0, row, 0);
        if (gemm.activation == Activation::gelu) {
            if (gemm.aux.data != nullptr)
                write(gemm.aux, item, row, column, value);
            value = gelu(value);
        } else if (gemm.activation == Activation::gelu_slope) {
            value *= gelu_slope(read(gemm.aux, item, row, column));
        }
        write(gemm.d, item, row, column, value);
    }
}

void compute(const Gemm &gemm)
{
    const GemmContext &context = gemm.context;
    if (context.workspace != nullptr)
        memset(context.workspace, NAN_BYTE,
               std::min(context.workspace_nbytes, SPOILED_WORKSPACE_NBYTES));
    std::vector<float> dense_a(static_cast<size_t>(gemm.d.n_rows * gemm.depth));
    std::vector<float> dense_b(static_cast<size_t>(gemm.depth * gemm.d.n_columns));
    std::vector<float> sums(static_cast<size_t>(gemm.d.n_rows));
    for (ptrdiff_t item = 0; item < gemm.n_items; item++) {
        widen(gemm.a, item, dense_a.data());
        widen(gemm.b, item, dense_b.data());
        for (ptrdiff_t column = 0; column < gemm.d.n_columns; column++) {
            sum_column(gemm, dense_a.data(), dense_b.data() + column * gemm.depth, sums);
            store_column(gemm, item, column, sums.data());
        }
    }
}

const char *unsupported_types(const Gemm &gemm, cublasComputeType_t compute_type)
{
    const cudaDataType type = gemm.a.type;
    if (compute_type != CUBLAS_COMPUTE_32F && compute_type != CUBLAS_COMPUTE_32F_PEDANTIC)
        return "only CUBLAS_COMPUTE_32F is simulated";
    if (type != gemm.b.type || (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF))
        return "A and B must share a type: fp32, fp16 or bf16";
    if (gemm.c.type != type && gemm.c.type != CUDA_R_32F)
        return "C must have the type of A and B, or fp32";
    if (gemm.d.type != gemm.c.type)
        return "C and D must share a type";
    if (type == CUDA_R_16BF && capability() < 80)
        return "bf16 needs compute capability 8.0";
    return nullptr;
}

const char *invalid_shapes(const Gemm &gemm)
{
    for (const Matrices &matrices : {gemm.a, gemm.b, gemm.c, gemm.d}) {
        if (matrices.n_rows < 0 || matrices.n_columns < 0 || gemm.n_items < 0)
            return "a size is negative";
        if (matrices.leading < std::max<ptrdiff_t>(1, matrices.n_rows))
            return "a leading dimension is below the rows that are stored";
        if (gemm.n_items > 1 && matrices.stride <= 0)
            return "the strides of a batch must be positive";
    }
    return nullptr;
}

/* Items may interleave, as the heads of attention do. */
bool items_overlap(const Matrices &matrices, ptrdiff_t n_items)
{
    for (ptrdiff_t item = 1; item < n_items; item++) {
        const ptrdiff_t row = item * matrices.stride % matrices.leading;
        const ptrdiff_t column = item * matrices.stride / matrices.leading;
        if ((row < matrices.n_rows && column < matrices.n_columns) ||
            (matrices.leading - row < matrices.n_rows && column + 1 < matrices.n_columns))
            return true;
    }
    return false;
}

bool outputs_overlap(const Gemm &gemm)
{
    const auto is_operand = [&](const void *data) {
        return data == gemm.a.data || data == gemm.b.data || data == gemm.bias.data;
    };
    const void *aux = gemm.aux.data;
    if (aux != nullptr && gemm.activation == Activation::gelu &&
        (is_operand(aux) || aux == gemm.c.data))
        return true;
    return is_operand(gemm.d.data) || gemm.d.data == aux || items_overlap(gemm.d, gemm.n_items);
}

void require_matrices(const Gemm &gemm, const Matrices &matrices, const char *what)
{
    if (matrices.n_rows == 0 || matrices.n_columns == 0)
        return;
    const auto numel = static_cast<size_t>(
        matrices.offset(gemm.n_items - 1, matrices.n_rows, matrices.n_columns - 1));
    const size_t element_nbytes = nbytes_of(matrices.type);
    require_reachable(gemm.context.gpu->index, matrices.data, numel * element_nbytes, what);
    if (reinterpret_cast<uintptr_t>(matrices.data) % element_nbytes != 0)
        die("%s is not aligned for its type", what);
}

void require_memory(const Gemm &gemm)
{
    const bool is_in_place = gemm.c.data == gemm.d.data;
    require_matrices(gemm, gemm.a, "cuBLAS's A");
    require_matrices(gemm, gemm.b, "cuBLAS's B");
    if (is_in_place || gemm.beta != 0)
        require_matrices(gemm, gemm.c, "cuBLAS's C");
    require_matrices(gemm, gemm.d, "cuBLAS's D");
    require_matrices(gemm, gemm.bias, "cuBLAS's bias");
    require_matrices(gemm, gemm.aux, "cuBLAS's auxiliary matrix");
    const GemmContext &context = gemm.context;
    if (context.workspace != nullptr)
        require_reachable(context.gpu->index, context.workspace, context.workspace_nbytes,
                          "cuBLAS's workspace");
    if (outputs_overlap(gemm))
        die("cuBLAS: the outputs overlap each other or an input");
}

} // namespace

cublasStatus_t refuse_gemm(cublasStatus_t status, const char *rule)
{
    complain("cuBLAS: %s", rule);
    return status;
}

cublasStatus_t check_gemm(const Gemm &gemm, cublasComputeType_t compute_type)
{
    if (const char *rule = unsupported_types(gemm, compute_type))
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, rule);
    if (const char *rule = invalid_shapes(gemm))
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, rule);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t queue_gemm(const Gemm &gemm)
{
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    Stream &stream = find_stream(gemm.context.stream);
    if (gemm.context.gpu != &gpu || stream.gpu != &gpu)
        return refuse_gemm(CUBLAS_STATUS_EXECUTION_FAILED,
                           "the handle or its stream is another GPU's");
    if (gpu.error != cudaSuccess)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    if (gemm.d.n_rows == 0 || gemm.d.n_columns == 0 || gemm.n_items == 0)
        return CUBLAS_STATUS_SUCCESS;
    require_memory(gemm);
    enqueue_launch(stream, {[gemm] { compute(gemm); }, {}, nullptr});
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace sim
