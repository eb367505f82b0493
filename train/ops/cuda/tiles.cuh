/* Matmuls of tiles in shared memory, on tensor cores.
 *
 * A block owns some lines of one side, and tiles of the other side stream past them. A warp owns 16
 * MT of the block's lines. Of each 16, a lane holds lines lane / 4 and that + 8, at columns 2 (lane
 * % 4) and the next of each 8. That is the layout of mma's results, and two such results side by
 * side are its left operand. */
#ifndef CZ_TRAIN_OPS_CUDA_TILES_CUH
#define CZ_TRAIN_OPS_CUDA_TILES_CUH

#include "core/device/cuda/kernel.cuh"

/* Arrays stay in registers only if every loop over them is unrolled.
 * NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define CZ_UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

#ifdef __CUDA_ARCH__
constexpr int CZ_COMPILED_CAPABILITY = __CUDA_ARCH__ / 10;
#else
constexpr int CZ_COMPILED_CAPABILITY = 90;
#endif

/* For a GPU without the tensor cores' instructions, the kernels that use tiles are compiled
 * empty. */
constexpr bool CZ_HAS_TILES = CZ_COMPILED_CAPABILITY >= 80;

/* The shared memory that Ada and consumer Ampere give a block. */
constexpr size_t CZ_MAX_TILES_NBYTES = 99 << 10;

constexpr int CZ_TILE_WARPS = 4;
constexpr int CZ_TILE_THREADS = 32 * CZ_TILE_WARPS;

/* D is the length of a line, padded with zeros. A tile of the other side has N lines. */
template <typename Element, int WIDTH, int WARP_TILES, int OTHER_LINES> struct cz_tiles {
    using T = Element;
    static constexpr int D = WIDTH;
    static constexpr int MT = WARP_TILES;
    static constexpr int N = OTHER_LINES;
    static constexpr int M = 16 * MT * CZ_TILE_WARPS; /* The block's own lines. */

    using scores = float[MT][N / 8][4];
    using sums = float[MT][D / 8][4];

    __device__ static int warp_first()
    {
        return static_cast<int>(threadIdx.x / 32 * 16 * MT);
    }

    /* The block's line of a lane's elements [m][*][2 h] and [m][*][2 h + 1]. */
    __device__ static int own_line(int m, int h)
    {
        return warp_first() + 16 * m + 8 * h + static_cast<int>(threadIdx.x % 32 / 4);
    }

    /* The other side's line, or in `sums` the column, of its elements [*][n][e]. */
    __device__ static int other_line(int n, int e)
    {
        return 8 * n + static_cast<int>(threadIdx.x % 4 * 2) + e % 2;
    }

    /* A line's 16-byte pieces are permuted by its number, so eight lines never meet in a bank. */
    __device__ static int place(int line, int piece)
    {
        return line * D + (piece ^ (line & 7)) * 8;
    }

    /* Starts to copy lines that lie `pitch` apart. Past `n_real` and `width`, they are zeros. */
    template <int LINES>
    __device__ static void fetch(uint16_t *tile, const uint16_t *from, ptrdiff_t pitch, int n_real,
                                 int width)
    {
        const int piece = static_cast<int>(threadIdx.x % (D / 8));
        CZ_UNROLLED (i, LINES * D / 8 / CZ_TILE_THREADS) {
            const int line =
                static_cast<int>(threadIdx.x / (D / 8)) + i * (CZ_TILE_THREADS * 8 / D);
            const bool is_real = line < n_real && piece * 8 < width;
            /* Within a tile, 32 bits do, and leave the loop more registers. */
            const auto offset = static_cast<unsigned>(line * pitch + piece * 8);
            cz_copy_async<16>(tile + place(line, piece), from + (is_real ? offset : 0), is_real);
        }
    }

    __device__ static uint32_t pack(float low, float high)
    {
        uint32_t bits = 0;
        if constexpr (std::is_same_v<T, __half>) {
            const __half2 pair = __floats2half2_rn(low, high);
            memcpy(&bits, static_cast<const void *>(&pair), sizeof bits);
        } else {
            const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
            memcpy(&bits, static_cast<const void *>(&pair), sizeof bits);
        }
        return bits;
    }

    /* out = this warp's lines of `own`, times the lines of `other` transposed */
    __device__ static void score(scores &out, const uint16_t *own, const uint16_t *other)
    {
        const int lane = static_cast<int>(threadIdx.x % 32);
        CZ_UNROLLED (m, MT)
            CZ_UNROLLED (n, N / 8)
                CZ_UNROLLED (e, 4)
                    out[m][n][e] = 0;
        CZ_UNROLLED (k, D / 16) {
            uint32_t a[MT][4];
            CZ_UNROLLED (m, MT) {
                const int line = warp_first() + 16 * m + lane % 16;
                cz_load_matrices<false>(a[m], own + place(line, 2 * k + lane / 16));
            }
            CZ_UNROLLED (n, N / 16) {
                const int line = 16 * n + lane % 8 + lane / 16 * 8;
                uint32_t b[4];
                cz_load_matrices<false>(b, other + place(line, 2 * k + lane / 8 % 2));
                CZ_UNROLLED (m, MT) {
                    cz_mma<T>(out[m][2 * n], a[m], b[0], b[1]);
                    cz_mma<T>(out[m][2 * n + 1], a[m], b[2], b[3]);
                }
            }
        }
    }

    /* out += weights, rounded to T, times the lines of `other` */
    __device__ static void mix(sums &out, const scores &weights, const uint16_t *other)
    {
        const int lane = static_cast<int>(threadIdx.x % 32);
        CZ_UNROLLED (k, N / 16) {
            uint32_t a[MT][4];
            CZ_UNROLLED (m, MT) {
                CZ_UNROLLED (i, 4) {
                    const float *pair = &weights[m][2 * k + i / 2][i % 2 * 2];
                    a[m][i] = pack(pair[0], pair[1]);
                }
            }
            CZ_UNROLLED (n, D / 16) {
                uint32_t b[4];
                cz_load_matrices<true>(b, other + place(16 * k + lane % 16, 2 * n + lane / 16));
                CZ_UNROLLED (m, MT) {
                    cz_mma<T>(out[m][2 * n], a[m], b[0], b[1]);
                    cz_mma<T>(out[m][2 * n + 1], a[m], b[2], b[3]);
                }
            }
        }
    }

    /* Writes the block's lines, times `factor`. `width` is a multiple of 8. */
    __device__ static void store(uint16_t *to, ptrdiff_t pitch, int n_real, int width,
                                 const sums &values, float factor)
    {
        CZ_UNROLLED (m, MT) {
            CZ_UNROLLED (h, 2) {
                CZ_UNROLLED (n, D / 8) {
                    if (own_line(m, h) >= n_real || 8 * n >= width)
                        continue;
                    uint16_t *pair = to + own_line(m, h) * pitch + other_line(n, 0);
                    *reinterpret_cast<uint32_t *>(pair) =
                        pack(factor * values[m][n][2 * h], factor * values[m][n][2 * h + 1]);
                }
            }
        }
    }
};

/* Over the four lanes that hold a line. All lanes of the warp call it. */
template <typename Combine> __device__ float cz_line_reduce(float value, Combine combine)
{
    CZ_UNROLLED (i, 2)
        value = combine(value, __shfl_xor_sync(CZ_ALL_LANES, value, 1 << i));
    return value;
}

#endif
