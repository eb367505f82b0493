/* A warp's matmuls of 16 x 16 squares, from matrices in shared memory. A lane holds eight elements
 * of a square, in the order that is both mma's result and its left operand. */
#ifndef CZ_TRAIN_OPS_CUDA_SQUARES_CUH
#define CZ_TRAIN_OPS_CUDA_SQUARES_CUH

#include "train/ops/cuda/tiles.cuh"

/* Where a lane's element `i` lies in a square. */
__device__ inline int cz_square_line(int i)
{
    return static_cast<int>(threadIdx.x % 32 / 4) + i / 2 % 2 * 8;
}

__device__ inline int cz_square_column(int i)
{
    return static_cast<int>(threadIdx.x % 4 * 2) + i % 2 + i / 4 * 8;
}

/* With eight more elements in each line, eight lines never meet in a bank. */
template <int LINES, int COLUMNS> struct cz_padded_matrix {
    alignas(16) uint16_t elements[LINES][COLUMNS + 8];

    __device__ uint16_t *at(int line, int column)
    {
        return &elements[line][column];
    }

    /* As cz_tiles::fetch(). */
    __device__ void fetch(const void *from, ptrdiff_t pitch, int n_real, int width)
    {
        const auto *source = static_cast<const uint16_t *>(from);
        CZ_UNROLLED (i, LINES * COLUMNS / 8 / CZ_TILE_THREADS) {
            const int piece = i * CZ_TILE_THREADS + static_cast<int>(threadIdx.x);
            const int line = piece / (COLUMNS / 8);
            const int column = piece % (COLUMNS / 8) * 8;
            const bool is_real = line < n_real && column < width;
            cz_copy_async<16>(at(line, column), source + (is_real ? line * pitch + column : 0),
                              is_real);
        }
    }
};

/* One of cz_tiles' own tiles. */
template <typename Tiles> struct cz_tile_matrix {
    alignas(16) uint16_t elements[Tiles::M * Tiles::D];

    __device__ uint16_t *at(int line, int column)
    {
        return elements + Tiles::place(line, column / 8) + column % 8;
    }

    __device__ void fetch(const uint16_t *from, ptrdiff_t pitch, int n_real, int width)
    {
        Tiles::template fetch<Tiles::M>(elements, from, pitch, n_real, width);
    }

    /* The warp writes its own lines, whole pieces at a time. */
    __device__ void store(uint16_t *to, ptrdiff_t pitch, int n_real, int width)
    {
        constexpr int N_PIECES = Tiles::D / 8;
        const int column = static_cast<int>(threadIdx.x % N_PIECES) * 8;
        CZ_UNROLLED (i, Tiles::MT * N_PIECES / 2) {
            const int line =
                Tiles::warp_first() + (32 * i + static_cast<int>(threadIdx.x % 32)) / N_PIECES;
            if (line < n_real && column < width)
                __stwb(reinterpret_cast<uint4 *>(to + line * pitch + column),
                       *reinterpret_cast<const uint4 *>(at(line, column)));
        }
    }
};

/* The 16-bit elements of a square, two to a word. */
template <typename T> struct cz_square {
    uint32_t words[4];

    /* The square at (line, column), or its transpose. A matmul's right side is given transposed. */
    template <bool TRANSPOSED, typename Matrix>
    __device__ static cz_square load(Matrix &matrix, int line, int column)
    {
        const int lane = static_cast<int>(threadIdx.x % 32);
        const int down = TRANSPOSED ? lane / 16 : lane / 8 % 2;
        const int across = TRANSPOSED ? lane / 8 % 2 : lane / 16;
        cz_square square;
        cz_load_matrices<TRANSPOSED>(square.words,
                                     matrix.at(line + 8 * down + lane % 8, column + 8 * across));
        return square;
    }

    __device__ static cz_square round(const cz_floats &values)
    {
        const cz_pack<T> pack = cz_pack_of<T>(values);
        cz_square square;
        memcpy(&square, &pack, sizeof square);
        return square;
    }

    __device__ void widen(cz_floats &values) const
    {
        cz_pack<T> pack;
        memcpy(&pack, this, sizeof pack);
        cz_unpack(values, pack);
    }

    template <typename Matrix> __device__ void store(Matrix &matrix, int line, int column) const
    {
        CZ_UNROLLED (i, 4) {
            uint16_t *pair =
                matrix.at(line + cz_square_line(2 * i), column + cz_square_column(2 * i));
            *reinterpret_cast<uint32_t *>(pair) = words[i];
        }
    }
};

/* sums += left right' */
template <typename T>
__device__ void cz_add_matmul(cz_floats &sums, const cz_square<T> &left, const cz_square<T> &right)
{
    CZ_UNROLLED (n, 2) {
        float quad[4];
        memcpy(quad, sums + 4 * n, sizeof quad);
        cz_mma<T>(quad, left.words, right.words[n], right.words[n + 2]);
        memcpy(sums + 4 * n, quad, sizeof quad);
    }
}

#endif
