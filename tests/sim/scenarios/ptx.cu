/* Dynamic shared memory, and the instructions that fused attention uses. */
#include "core/device/cuda/ptx.cuh"

#include <string>

#include "tests/sim/scenarios/scenarios.h"

namespace {

constexpr size_t KIB = 1024;

template <typename Kernel, typename... Arguments>
void run(dim3 grid, dim3 block, size_t shared_nbytes, Kernel kernel, Arguments... arguments)
{
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = block;
    config.dynamicSmemBytes = shared_nbytes;
    ok(cudaLaunchKernelEx(&config, kernel, arguments...));
    ok(cudaDeviceSynchronize());
}

constexpr size_t SIDE = 16;
constexpr size_t NUMEL = SIDE * SIDE;

/* One warp multiplies two row-major squares, which lie one after the other. */
template <typename T>
__global__ void multiply_squares(float *product, const T *squares, bool transposes_b)
{
    auto *a = static_cast<uint16_t *>(cz_shared_memory());
    const size_t lane = threadIdx.x;
    for (size_t i = 8 * lane; i < 2 * NUMEL; i += size_t{8} * warpSize)
        cz_copy_async<16>(a + i, squares + i, true);
    cz_await_copies();

    const size_t line = lane % 16 * SIDE + lane / 16 * 8;
    uint32_t left[4];
    uint32_t right[4];
    cz_load_matrices<false>(left, a + line);
    if (transposes_b)
        cz_load_matrices<true>(right, a + NUMEL + line);
    else
        cz_load_matrices<false>(right, a + NUMEL + line);
    for (size_t part = 0; part < 2; part++) {
        float sums[4] = {1, 1, 1, 1};
        cz_mma<T>(sums, left, right[2 * part], right[2 * part + 1]);
        for (size_t i = 0; i < 4; i++)
            product[(lane / 4 + i / 2 * 8) * SIDE + part * 8 + lane % 4 * 2 + i % 2] = sums[i];
    }
}

/* Small whole numbers, whose products and sums are exact. */
float entry(size_t index)
{
    return static_cast<float>(index * index % 251 % 17) - 8;
}

template <typename T> void untransposed_operand(bool is_sound)
{
    auto *squares = reinterpret_cast<T *>(pinned_floats(NUMEL));
    for (size_t i = 0; i < 2 * NUMEL; i++)
        squares[i] = entry(i);
    std::vector<float> right(NUMEL, 1);
    for (size_t i = 0; i < NUMEL; i++) {
        for (size_t k = 0; k < SIDE; k++)
            right[i] += entry(i / SIDE * SIDE + k) * entry(NUMEL + k * SIDE + i % SIDE);
    }
    float *product = device_floats(NUMEL);
    run(1, warpSize, 2 * NUMEL * sizeof(T), multiply_squares<T>, product, squares, is_sound);
    expect(download(product, NUMEL, nullptr) == right);
}

__global__ void multiply_in_lanes(unsigned n_lanes, unsigned n_in_first_branch)
{
    float sums[4] = {};
    const uint32_t zeros[4] = {};
    if (threadIdx.x >= n_lanes)
        return;
    if (threadIdx.x < n_in_first_branch)
        cz_mma<__half>(sums, zeros, 0, 0);
    else
        cz_mma<__half>(sums, zeros, 1, 1);
}

void missing_lane(bool is_sound)
{
    run(1, warpSize, 0, multiply_in_lanes, is_sound ? 32U : 31U, 32U);
}

void divergent_mma(bool is_sound)
{
    run(1, warpSize, 0, multiply_in_lanes, 32U, is_sound ? 32U : 16U);
}

void mma_on_turing(bool is_sound)
{
    setenv("CZ_SIM_CAPABILITY", is_sound ? "80" : "75", 1);
    missing_lane(true);
}

constexpr size_t N_THREADS = 64;

/* Each thread reads what the opposite one fetched: first a one, and then zeros. */
__global__ void fetch_twice(const float *one, bool awaits, bool waits_for_readers)
{
    auto *buffer = static_cast<float *>(cz_shared_memory());
    for (const bool is_real : {true, false}) {
        cz_copy_async<4>(buffer + threadIdx.x, one, is_real);
        if (awaits)
            cz_await_copies();
        else
            __syncthreads();
        expect(buffer[N_THREADS - 1 - threadIdx.x] == (is_real ? 1.0F : 0.0F));
        if (waits_for_readers)
            __syncthreads();
    }
}

void missing_copy_wait(bool is_sound)
{
    run(1, N_THREADS, N_THREADS * sizeof(float), fetch_twice, upload({1}, nullptr), is_sound, true);
}

void early_refill(bool is_sound)
{
    run(8, N_THREADS, N_THREADS * sizeof(float), fetch_twice, upload({1}, nullptr), true, is_sound);
}

void copy_on_turing(bool is_sound)
{
    setenv("CZ_SIM_CAPABILITY", is_sound ? "80" : "75", 1);
    missing_copy_wait(true);
}

__global__ void copy_to(int index, const float *source)
{
    cz_copy_async<16>(static_cast<float *>(cz_shared_memory()) + index, source, true);
    cz_await_copies();
}

/* Both buffers have eight floats. The sound copy takes their second halves. */
template <int faulty_to, int faulty_from> void stray_copy(bool is_sound)
{
    const float *source = device_floats(8);
    if (is_sound)
        run(1, 1, 8 * sizeof(float), copy_to, 4, source + 4);
    else
        run(1, 1, 8 * sizeof(float), copy_to, faulty_to, source + faulty_from);
}

__global__ void load_lines(int first)
{
    const uint16_t *lines = static_cast<uint16_t *>(cz_shared_memory()) + first;
    uint32_t registers[4];
    cz_load_matrices<false>(registers, lines + size_t{8} * threadIdx.x);
}

template <int faulty_first> void stray_lines(bool is_sound)
{
    run(1, warpSize, size_t{33} * 16, load_lines, is_sound ? 8 : faulty_first);
}

__global__ void store_shared(int index)
{
    static_cast<float *>(cz_shared_memory())[index] = 1;
}

template <int numel, int faulty_index> void stray_shared_write(bool is_sound)
{
    device_floats(1); /* Faults are explained only once there is memory. */
    run(1, 1, numel * sizeof(float), store_shared, is_sound ? numel - 1 : faulty_index);
}

__global__ void read_shared(float *out, bool all_blocks_set)
{
    auto *value = static_cast<float *>(cz_shared_memory());
    if (all_blocks_set || blockIdx.x > 0)
        *value = 1;
    out[blockIdx.x] = *value;
}

void unset_shared_memory(bool is_sound)
{
    float *out = device_floats(4);
    run(4, 1, sizeof(float), read_shared, out, true);
    run(4, 1, sizeof(float), read_shared, out, is_sound);
    expect(download(out, 4, nullptr) == std::vector<float>(4, 1));
}

template <typename Kernel> void allow(Kernel kernel, size_t nbytes)
{
    ok(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                            static_cast<int>(nbytes)));
}

void shared_memory_not_asked_for(bool is_sound)
{
    run(1, 1, 48 * KIB, store_shared, 0);
    allow(is_sound ? store_shared : load_lines, 49 * KIB);
    run(1, 1, 49 * KIB, store_shared, 0);
}

template <int capability, size_t limit_kib> void too_much_shared_memory(bool is_sound)
{
    setenv("CZ_SIM_CAPABILITY", std::to_string(capability).c_str(), 1);
    cudaDeviceProp properties;
    ok(cudaGetDeviceProperties(&properties, 0));
    expect(properties.sharedMemPerBlockOptin == limit_kib * KIB);
    cudaFuncAttributes attributes;
    ok(cudaFuncGetAttributes(&attributes, store_shared));
    expect(attributes.ptxVersion == capability);
    allow(store_shared, limit_kib * KIB + (is_sound ? 0 : 1));
    run(1, 1, limit_kib * KIB, store_shared, 0);
}

__global__ void check_intrinsics(unsigned *n_blocks_done)
{
    expect(cz_power_of_two(3) == 8 && cz_power_of_two(-127) == 0);
    expect(__fdividef(3, 2) == 1.5F && __fdividef(0x1p127F, 0x1p127F) == 0);
    expect(__frcp_rn(4) == 0.25F);
    expect(__half2float(__floats2half2_rn(1, 2049).y) == 2048);
    expect(__bfloat162float(__floats2bfloat162_rn(259, 1).x) == 260);
    __threadfence();
    const unsigned before = __ldcg(n_blocks_done);
    expect(atomicInc(n_blocks_done, 4) == before);
}

void ticket_that_does_not_wrap(bool is_sound)
{
    auto *n_blocks_done = reinterpret_cast<unsigned *>(pinned_floats(1));
    *n_blocks_done = 0;
    run(is_sound ? 5 : 4, 1, 0, check_intrinsics, n_blocks_done);
    expect(*n_blocks_done == 0);
}

} // namespace

std::vector<Scenario> ptx_scenarios()
{
    static constexpr char TOO_MUCH[] = "than this GPU has";
    return {
        {"an untransposed fp16 operand", untransposed_operand<__half>, WRONG_RESULT},
        {"an untransposed bf16 operand", untransposed_operand<__nv_bfloat16>, WRONG_RESULT},
        {"mma without a lane", missing_lane, "needs all 32 lanes"},
        {"mma in two branches", divergent_mma, "different instructions"},
        {"mma on Turing", mma_on_turing, "mma needs compute capability 8.0"},
        {"cp.async on Turing", copy_on_turing, "cp.async needs compute capability 8.0"},
        {"a missing wait for a copy", missing_copy_wait, WRONG_RESULT},
        {"a buffer refilled while it is read", early_refill, WRONG_RESULT},
        {"a copy past shared memory", stray_copy<8, 0>, "destination of cp.async is out of bounds"},
        {"a copy from past an allocation", stray_copy<0, 8>, "source of cp.async is out of bounds"},
        {"a misaligned destination", stray_copy<2, 4>, "destination of cp.async is not aligned"},
        {"a misaligned source", stray_copy<4, 2>, "source of cp.async is not aligned"},
        {"ldmatrix past shared memory", stray_lines<16>, "ldmatrix is out of bounds"},
        {"a misaligned ldmatrix", stray_lines<4>, "ldmatrix is not aligned"},
        {"a write just past shared memory", stray_shared_write<5, 5>, IN_THE_FENCE},
        {"a write just before shared memory", stray_shared_write<5, -1>, IN_THE_FENCE},
        {"a write far past shared memory", stray_shared_write<8, 9000>, "dynamic shared memory"},
        {"shared memory that was never set", unset_shared_memory, WRONG_RESULT},
        {"shared memory that was not asked for", shared_memory_not_asked_for, "48 KiB"},
        {"too much shared memory on 7.5", too_much_shared_memory<75, 64>, TOO_MUCH},
        {"too much shared memory on 8.0", too_much_shared_memory<80, 163>, TOO_MUCH},
        {"too much shared memory on 8.9", too_much_shared_memory<89, 99>, TOO_MUCH},
        {"too much shared memory on 9.0", too_much_shared_memory<90, 227>, TOO_MUCH},
        {"too much shared memory on 12.0", too_much_shared_memory<120, 99>, TOO_MUCH},
        {"a ticket that does not wrap", ticket_that_does_not_wrap, WRONG_RESULT},
    };
}
