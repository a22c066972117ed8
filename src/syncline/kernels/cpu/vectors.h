// What the CPU kernels share: vectors as wide as the build's, and a tile of a matrix product held in registers.

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define WIDE_ROWS 12  // of a tile that is two vectors wide: what the registers hold
#else
#define LANES 8
#define WIDE_ROWS 6
#endif
#define TILE_ROWS(vectors) ((vectors) == 2 ? WIDE_ROWS : 8)

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define WORTH_THREADS 32768  // elements

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), may_alias));

INLINE vec spread(float value) { return value - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

// `left` is how many floats the row still has. Lanes beyond them get `filler`.
INLINE vec load(const float *from, i64 left, float filler) {
    vec value;
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&value, from, sizeof value);
        return value;
    }
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < left ? from[lane] : filler;
    memcpy(&value, lanes, sizeof value);
    return value;
}

INLINE void store(float *to, i64 left, vec value) {
    if (__builtin_expect(left >= LANES, 1)) memcpy(to, &value, sizeof value);
    else for (int lane = 0; lane < left; lane++) to[lane] = value[lane];
}

INLINE float sum_of(vec values) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

INLINE float peak_of(vec values) {
    float peak = values[0];
    for (int lane = 1; lane < LANES; lane++) peak = MAX(peak, values[lane]);
    return peak;
}

// 2^n e^r, with r within ln(2) / 2 of zero, where seven terms of the series reach float32's precision. NaN stays NaN.
INLINE vec exponential(vec x) {
    ivec vanishes = x < -87.0f;
    x = choose(x > 88.0f, spread(88.0f), x);
    vec shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1.0f / 720 + r * (1.0f / 5040);
    series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * series)))));
    return (vec)(~vanishes & (ivec)(series * (vec)(((ivec)shifted + 127) << 23)));
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

// sums[r][v] = the sum over k < depth of rows[r][k] * panel[k * stride + v], for TILE_ROWS(vectors) rows.
// The rows are read where they lie. Meanwhile as many floats are fetched from `ahead` on, unless it is null.
INLINE void tile(
    const float *const *rows, const vec *panel, i64 stride, i64 depth, int vectors, const float *ahead, vec *sums
) {
    const int count = TILE_ROWS(vectors);
    vec held[WIDE_ROWS + 2][2] = {0};
#pragma GCC unroll 2
    for (i64 k = 0; k < depth; k++) {
        if (ahead) __builtin_prefetch(ahead + k * count, 0, 2);
        UNROLLED for (int r = 0; r < count; r++)
            UNROLLED for (int v = 0; v < vectors; v++) held[r][v] += rows[r][k] * panel[k * stride + v];
    }
    UNROLLED for (int r = 0; r < count; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r * vectors + v] = held[r][v];
}
