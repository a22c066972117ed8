// The kernels that a whole layer is made of.

#include "vectors.h"

typedef struct {
    const float *data;
    i64 head_stride, token_stride;
} Heads;

// The last four are as in `PagedBatch`. Outputs are [tokens, query heads, width], log_totals [query heads, tokens].
typedef struct {
    Heads queries, keys, values;
    float *outputs, *log_totals;
    const float *sinks;
    i64 tokens, heads, group, width, window, page_bits, tile_count;
    const i64 *positions, *tables, *tiles, *pages;
} Attention;

extern void attend_cached(i64, const Attention *, float *const *, const i64 *, double, double);
extern void product(i64, const float *, i64, const float *, float *, float *, i64, i64, i64);
extern void norm_forward(i64, const float *, const float *, float *, i64, i64, double);
extern void swiglu_forward(i64, const float *, i64, const float *, i64, float *, i64, i64);
extern void rotate(i64, const float *, i64, i64, const float *, const float *, float *, i64, i64, i64, i64, i64);
