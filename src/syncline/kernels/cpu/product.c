// A few rows times a weight matrix, which is streamed once from where it lies. A BLAS library would repack it on
// every call, and packing it ahead would take a second copy of the model. Here only the few rows are packed.

#include "kernels.h"

#define BLOCK 24  // of the weight's rows: whole tiles of either width

// `ahead` is where to fetch `BLOCK` x `depth` floats from meanwhile, if anywhere.
INLINE void multiply_block(
    const vec *panel, i64 rows, int vectors, const float *weight, i64 columns, i64 depth, const float *ahead,
    float *outputs, i64 width
) {
    const int count = TILE_ROWS(vectors);
    vec sums[2 * BLOCK];
    for (i64 first = 0; first < columns; first += count) {
        const float *own[WIDE_ROWS + 2];
        UNROLLED for (int r = 0; r < count; r++) own[r] = weight + MIN(first + r, columns - 1) * depth;
        if (ahead) tile(own, panel, vectors, depth, vectors, ahead + first * depth, sums + first * vectors);
        else tile(own, panel, vectors, depth, vectors, 0, sums + first * vectors);
    }
    for (i64 row = 0; row < rows; row++) {
        const float *from = (const float *)sums + row;
        if (columns == BLOCK)
            for (int c = 0; c < BLOCK; c++) outputs[row * width + c] = from[c * vectors * LANES];
        else
            for (int c = 0; c < columns; c++) outputs[row * width + c] = from[c * vectors * LANES];
    }
}

// `scratch` has room for the inputs, with their rows rounded up to whole vectors, and is aligned to one.
void product(
    i64 threads, const float *inputs, i64 stride, const float *weight, float *outputs, float *scratch, i64 rows,
    i64 width, i64 depth
) {
#pragma omp parallel num_threads(threads) if (width * depth >= WORTH_THREADS)
    {
#pragma omp for schedule(static)
        for (i64 start = 0; start < depth; start += 64)
            for (i64 first = 0; first < rows; first += 2 * LANES) {
                i64 lanes = rows - first > LANES ? 2 * LANES : LANES, end = MIN(start + 64, depth);
                for (i64 lane = 0; lane < lanes; lane++) {
                    const float *row = inputs + MIN(first + lane, rows - 1) * stride;
                    float *to = scratch + first * depth + lane;
                    UNROLLED for (i64 k = start; k < end; k++) to[k * lanes] = row[k];
                }
            }
#pragma omp for schedule(static) nowait
        for (i64 column = 0; column < width; column += BLOCK)
            for (i64 first = 0; first < rows; first += 2 * LANES) {
                const vec *panel = (const vec *)(scratch + first * depth);
                const float *block = weight + column * depth;
                float *to = outputs + first * width + column;
                i64 left = MIN(rows - first, 2 * LANES), columns = MIN(BLOCK, width - column);
                const float *ahead = first ? 0 : block + BLOCK / 2 * depth;
                if (left > LANES) multiply_block(panel, left, 2, block, columns, depth, ahead, to, width);
                else multiply_block(panel, left, 1, block, columns, depth, ahead, to, width);
            }
    }
}
