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

/* One matrix as the product sees it, without gaps. */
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
void sum_column(const Product &product, const float *dense_a, const float *b_column,
                std::vector<float> &sums)
{
    const ptrdiff_t middle = product.depth / 2;
    std::fill(sums.begin(), sums.end(), 0.0F);
    add_terms(sums.data(), product.d.n_rows, dense_a, b_column, 0, middle);
    if (product.context.sums_in_output_type) {
        for (float &sum : sums)
            sum = rounded(sum, product.d.type);
    }
    add_terms(sums.data(), product.d.n_rows, dense_a, b_column, middle,
              product.depth - product.n_lost_terms);
}

void store_column(const Product &product, ptrdiff_t item, ptrdiff_t column, const float *sums)
{
    for (ptrdiff_t row = 0; row < product.d.n_rows; row++) {
        const float kept =
            product.beta == 0 ? 0 : product.beta * read(product.c, item, row, column);
        float value = product.alpha * sums[row] + kept;
        if (product.bias.data != nullptr)
            value += read(product.bias, 0, row, 0);
        if (product.activation == Activation::gelu) {
            if (product.aux.data != nullptr)
                write(product.aux, item, row, column, value);
            value = gelu(value);
        } else if (product.activation == Activation::gelu_slope) {
            value *= gelu_slope(read(product.aux, item, row, column));
        }
        write(product.d, item, row, column, value);
    }
}

void compute(const Product &product)
{
    const ProductContext &context = product.context;
    if (context.workspace != nullptr)
        memset(context.workspace, NAN_BYTE,
               std::min(context.workspace_nbytes, SPOILED_WORKSPACE_NBYTES));
    std::vector<float> dense_a(static_cast<size_t>(product.d.n_rows * product.depth));
    std::vector<float> dense_b(static_cast<size_t>(product.depth * product.d.n_columns));
    std::vector<float> sums(static_cast<size_t>(product.d.n_rows));
    for (ptrdiff_t item = 0; item < product.n_items; item++) {
        widen(product.a, item, dense_a.data());
        widen(product.b, item, dense_b.data());
        for (ptrdiff_t column = 0; column < product.d.n_columns; column++) {
            sum_column(product, dense_a.data(), dense_b.data() + column * product.depth, sums);
            store_column(product, item, column, sums.data());
        }
    }
}

const char *unsupported_types(const Product &product, cublasComputeType_t compute_type)
{
    const cudaDataType type = product.a.type;
    if (compute_type != CUBLAS_COMPUTE_32F && compute_type != CUBLAS_COMPUTE_32F_PEDANTIC)
        return "only CUBLAS_COMPUTE_32F is simulated";
    if (type != product.b.type || (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF))
        return "A and B must share a type: fp32, fp16 or bf16";
    if (product.c.type != type && product.c.type != CUDA_R_32F)
        return "C must have the type of A and B, or fp32";
    if (product.d.type != product.c.type)
        return "C and D must share a type";
    if (type == CUDA_R_16BF && capability() < 80)
        return "bf16 needs compute capability 8.0";
    return nullptr;
}

const char *invalid_shapes(const Product &product)
{
    for (const Matrices &matrices : {product.a, product.b, product.c, product.d}) {
        if (matrices.n_rows < 0 || matrices.n_columns < 0 || product.n_items < 0)
            return "a size is negative";
        if (matrices.leading < std::max<ptrdiff_t>(1, matrices.n_rows))
            return "a leading dimension is below the rows that are stored";
        if (product.n_items > 1 && matrices.stride <= 0)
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

bool outputs_overlap(const Product &product)
{
    const auto is_operand = [&](const void *data) {
        return data == product.a.data || data == product.b.data || data == product.bias.data;
    };
    const void *aux = product.aux.data;
    if (aux != nullptr && product.activation == Activation::gelu &&
        (is_operand(aux) || aux == product.c.data))
        return true;
    return is_operand(product.d.data) || product.d.data == aux ||
           items_overlap(product.d, product.n_items);
}

void require_matrices(const Product &product, const Matrices &matrices, const char *what)
{
    if (matrices.n_rows == 0 || matrices.n_columns == 0)
        return;
    const auto numel = static_cast<size_t>(
        matrices.offset(product.n_items - 1, matrices.n_rows, matrices.n_columns - 1));
    const size_t element_nbytes = nbytes_of(matrices.type);
    require_reachable(product.context.gpu->index, matrices.data, numel * element_nbytes, what);
    if (reinterpret_cast<uintptr_t>(matrices.data) % element_nbytes != 0)
        die("%s is not aligned for its type", what);
}

void require_memory(const Product &product)
{
    const bool is_in_place = product.c.data == product.d.data;
    require_matrices(product, product.a, "cuBLAS's A");
    require_matrices(product, product.b, "cuBLAS's B");
    if (is_in_place || product.beta != 0)
        require_matrices(product, product.c, "cuBLAS's C");
    require_matrices(product, product.d, "cuBLAS's D");
    require_matrices(product, product.bias, "cuBLAS's bias");
    require_matrices(product, product.aux, "cuBLAS's auxiliary matrix");
    const ProductContext &context = product.context;
    if (context.workspace != nullptr)
        require_reachable(context.gpu->index, context.workspace, context.workspace_nbytes,
                          "cuBLAS's workspace");
    if (outputs_overlap(product))
        die("cuBLAS: the outputs overlap each other or an input");
}

} // namespace

cublasStatus_t refuse_product(cublasStatus_t status, const char *rule)
{
    complain("cuBLAS: %s", rule);
    return status;
}

cublasStatus_t check_product(const Product &product, cublasComputeType_t compute_type)
{
    if (const char *rule = unsupported_types(product, compute_type))
        return refuse_product(CUBLAS_STATUS_NOT_SUPPORTED, rule);
    if (const char *rule = invalid_shapes(product))
        return refuse_product(CUBLAS_STATUS_INVALID_VALUE, rule);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t queue_product(const Product &product)
{
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    Stream &stream = find_stream(product.context.stream);
    if (product.context.gpu != &gpu || stream.gpu != &gpu)
        return refuse_product(CUBLAS_STATUS_EXECUTION_FAILED,
                              "the handle or its stream is another GPU's");
    if (gpu.error != cudaSuccess)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    if (product.d.n_rows == 0 || product.d.n_columns == 0 || product.n_items == 0)
        return CUBLAS_STATUS_SUCCESS;
    require_memory(product);
    enqueue_launch(stream, {[product] { compute(product); }, {}, nullptr});
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace sim
