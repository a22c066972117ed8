// A few rows times a weight matrix, which is streamed once from where it lies. A BLAS library would repack it on
// every call, and packing it ahead would take a second copy of the model. Here only the few rows are packed.

#include "vectors.h"

#define BLOCK 24  // of the weight's rows: whole tiles of either width

INLINE void multiply_block(
    const vec *panel, i64 rows, int vectors, const float *weight, i64 columns, i64 depth, int streams,
    float *outputs, i64 width
) {
    const int count = TILE_ROWS(vectors);
    for (i64 first = 0; first < columns; first += count) {
        const float *own[WIDE_ROWS + 2];
        vec sums[2 * WIDE_ROWS];
        UNROLLED for (int r = 0; r < count; r++) own[r] = weight + MIN(first + r, columns - 1) * depth;
        if (streams) tile(own, panel, vectors, depth, vectors, own[0] + count * depth, sums);
        else tile(own, panel, vectors, depth, vectors, 0, sums);
        for (i64 row = 0; row < rows; row++)
            UNROLLED for (int r = 0; r < count; r++)
                if (first + r < columns) outputs[row * width + first + r] = ((float *)&sums[r * vectors])[row];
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
                i64 lanes = rows - first > LANES ? 2 * LANES : LANES;
                for (i64 lane = 0; lane < lanes; lane++) {
                    const float *row = inputs + MIN(first + lane, rows - 1) * stride;
                    for (i64 k = start; k < MIN(start + 64, depth); k++)
                        scratch[first * depth + k * lanes + lane] = row[k];
                }
            }
#pragma omp for schedule(static) nowait
        for (i64 column = 0; column < width; column += BLOCK)
            for (i64 first = 0; first < rows; first += 2 * LANES) {
                const vec *panel = (const vec *)(scratch + first * depth);
                const float *block = weight + column * depth;
                float *to = outputs + first * width + column;
                i64 left = MIN(rows - first, 2 * LANES), columns = MIN(BLOCK, width - column);
                if (left > LANES) multiply_block(panel, left, 2, block, columns, depth, !first, to, width);
                else multiply_block(panel, left, 1, block, columns, depth, !first, to, width);
            }
    }
}
