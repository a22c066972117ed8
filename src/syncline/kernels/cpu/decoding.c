// A whole layer of models/layers/fused_layer.py for a few tokens, with no Python between its steps.

#include "kernels.h"

// The bias and the heads' norms may be null.
typedef struct {
    const float *first_norm, *qkv, *bias, *query_norm, *key_norm, *output, *second_norm, *gate_up, *down;
    i64 width, queries, kv, head_width, inner, window;
} Layer;

INLINE void add(float *restrict to, const float *values, i64 count, float share) {
    for (i64 at = 0; at < count; at++) to[at] += share * values[at];
}

// `scratch` is three aligned parts of `room` floats. Of `pass`, only the tokens' places are set. With a `half` of 0,
// nothing turns.
void decode_layer(
    i64 threads, const Layer *l, const Attention *pass, float *const *address, const i64 *slots, float *hidden,
    const float *cosines, const float *sines, i64 half, float *scratch, i64 room, double eps, double scale, double share
) {
    i64 tokens = pass->tokens, head = l->head_width, turning = l->queries + l->kv, heads = turning + l->kv;
    float *wide = scratch, *narrow = scratch + room, *packed = scratch + 2 * room;

    norm_forward(threads, hidden, l->first_norm, narrow, tokens, l->width, eps);
    product(threads, narrow, l->width, l->qkv, wide, packed, tokens, heads * head, l->width);
    for (i64 token = 0; token < tokens; token++) {
        float *query = wide + token * heads * head, *key = query + l->queries * head;
        if (l->bias) add(query, l->bias, heads * head, 1);
        if (l->query_norm) norm_forward(1, query, l->query_norm, query, l->queries, head, eps);
        if (l->key_norm) norm_forward(1, key, l->key_norm, key, l->kv, head, eps);
    }
    rotate(threads, wide, head, heads * head, cosines, sines, packed, tokens, turning, head, half, 1);

    Attention a = *pass;
    a.queries = (Heads){packed, head, turning * head};
    a.keys = (Heads){packed + l->queries * head, head, turning * head};
    a.values = (Heads){wide + turning * head, head, heads * head};
    a.outputs = narrow, a.heads = l->kv, a.group = l->queries / l->kv, a.width = head, a.window = l->window;
    attend_cached(threads, &a, address, slots, scale, 0);
    product(threads, narrow, l->queries * head, l->output, wide, packed, tokens, l->width, l->queries * head);
    add(hidden, wide, tokens * l->width, share);

    norm_forward(threads, hidden, l->second_norm, narrow, tokens, l->width, eps);
    product(threads, narrow, l->width, l->gate_up, wide, packed, tokens, 2 * l->inner, l->width);
    swiglu_forward(threads, wide, 2 * l->inner, wide + l->inner, 2 * l->inner, narrow, tokens, l->inner);
    product(threads, narrow, l->inner, l->down, wide, packed, tokens, l->width, l->inner);
    add(hidden, wide, tokens * l->width, share);
}
