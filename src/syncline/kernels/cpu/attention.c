// Attention over keys that are read where they lie: in the cache's pages, or along a path through a prefix tree,
// which is pages of one token. Each lane of a vector is a query, so the softmax never sums across lanes.

#include "kernels.h"

#define KEYS 48  // at a time: whole tiles of either width

// Some queries of one KV head, and the keys that any of them sees. If they are of several sequences, the first
// `shared` keys are the same for all.
typedef struct {
    i64 rows, token[2 * LANES], head[2 * LANES], low, high, shared, is_decoding;
    const i64 *pages;
    ivec positions[2];
} Panel;

// How many keys the sequences of two tokens begin with alike.
INLINE i64 shared_keys(const Attention *a, i64 one, i64 other) {
    const i64 *ones = a->pages + a->tables[one], *others = a->pages + a->tables[other];
    i64 count = 0, most = MIN(a->positions[one], a->positions[other]) >> a->page_bits;
    while (count < most && ones[count] == others[count]) count++;
    return count << a->page_bits;
}

INLINE Panel panel_at(const Attention *a, i64 head, i64 first_token, i64 first_row, i64 rows) {
    Panel p = {.rows = rows, .pages = a->pages + a->tables[first_token]};
    for (int lane = 0; lane < 2 * LANES; lane++) {
        int row = first_row + MIN(lane, rows - 1), group = a->group;
        p.token[lane] = first_token + row / group;
        p.head[lane] = head * group + row % group;
        p.positions[lane / LANES][lane % LANES] = a->positions[p.token[lane]];
    }
    p.is_decoding = p.token[0] == p.token[rows - 1] || a->tables[p.token[0]] != a->tables[p.token[rows - 1]];
    p.low = MAX(0, p.positions[0][0] - a->window + 1);
    p.high = p.shared = p.positions[1][LANES - 1] + 1;
    for (i64 token = p.token[0]; token <= p.token[rows - 1]; token++)
        if (a->tables[token] != a->tables[first_token]) {
            p.low = MIN(p.low, MAX(0, a->positions[token] - a->window + 1));
            p.shared = MIN(p.shared, shared_keys(a, first_token, token));
        }
    return p;
}

INLINE const float *row_of(Heads each, i64 head, i64 token) {
    return each.data + head * each.head_stride + token * each.token_stride;
}

INLINE i64 slot_of(const Attention *a, const i64 *pages, i64 position) {
    return (pages[position >> a->page_bits] << a->page_bits) + (position & ((1 << a->page_bits) - 1));
}

INLINE void to_lanes(const Panel *p, Heads from, i64 width, float scale, int vectors, vec *to) {
    memset(to, 0, width * vectors * sizeof(vec));
    for (i64 lane = 0; lane < p->rows; lane++) {
        const float *row = row_of(from, p->head[lane], p->token[lane]);
        for (i64 d = 0; d < width; d++) ((float *)to)[d * vectors * LANES + lane] = row[d] * scale;
    }
}

INLINE void from_lanes(const Attention *a, const Panel *p, const vec *from, const vec *scales, int vectors, float *to) {
    for (i64 lane = 0; lane < p->rows; lane++) {
        float *row = to + (p->token[lane] * a->heads * a->group + p->head[lane]) * a->width;
        for (i64 d = 0; d < a->width; d++)
            row[d] = ((const float *)from)[d * vectors * LANES + lane] * ((const float *)scales)[lane];
    }
}

// Fills the three lists with the next keys, the last of them repeated, and gives their number.
INLINE i64 next_keys(
    const Attention *a, const Panel *p, i64 head, i64 start, i64 *slots, const float **keys, const float **values
) {
    i64 count = MIN(KEYS, p->high - start);
    for (i64 j = 0; j < KEYS; j++) {
        slots[j] = slot_of(a, p->pages, start + MIN(j, count - 1));
        keys[j] = row_of(a->keys, head, slots[j]);
        values[j] = row_of(a->values, head, slots[j]);
    }
    return count;
}

INLINE void dots(const float **rows, i64 count, const vec *panel, i64 width, int vectors, vec *to) {
    for (i64 j = 0; j < count; j += TILE_ROWS(vectors))
        tile(rows + j, panel, vectors, width, vectors, 0, to + j * vectors);
}

INLINE void weigh_features(
    const float **rows, i64 count, const vec *weights, i64 d, int features, int vectors, vec *to
) {
    vec held[8][2];
    UNROLLED for (int f = 0; f < features; f++)
        UNROLLED for (int v = 0; v < vectors; v++) held[f][v] = to[(d + f) * vectors + v];
    for (i64 j = 0; j < count; j++)
        UNROLLED for (int f = 0; f < features; f++)
            UNROLLED for (int v = 0; v < vectors; v++) held[f][v] += rows[j][d + f] * weights[j * vectors + v];
    UNROLLED for (int f = 0; f < features; f++)
        UNROLLED for (int v = 0; v < vectors; v++) to[(d + f) * vectors + v] = held[f][v];
}

// to[d] += the sum over j of rows[j][d] * weights[j]
INLINE void weigh(const float **rows, i64 count, const vec *weights, i64 width, int vectors, vec *to) {
    const int most = MIN(8, TILE_ROWS(vectors));
    i64 d = 0;
    for (; d + most <= width; d += most) weigh_features(rows, count, weights, d, most, vectors, to);
    for (; d + 4 <= width; d += 4) weigh_features(rows, count, weights, d, 4, vectors, to);
    for (; d < width; d++) weigh_features(rows, count, weights, d, 1, vectors, to);
}

INLINE vec capped(vec scores, float cap) {
    if (cap) scores = cap * (2 * sigmoid(scores * (2 / cap)) - 1);
    return scores;
}

INLINE vec masked(const Attention *a, vec scores, ivec positions, i64 key) {
    ivec distance = positions - (int32_t)key;
    return choose((distance >= 0) & (distance < (int32_t)a->window), scores, spread(-INFINITY));
}

// One more stretch of keys for a softmax that is under way.
INLINE void attend_to_keys(
    const Attention *a, const Panel *p, i64 head, const vec *query, float cap, int vectors, vec *result, vec *peaks,
    vec *totals
) {
    i64 width = a->width, slots[KEYS];
    vec scores[KEYS * 2];
    const float *keys[KEYS], *values[KEYS];
    for (i64 start = p->low; start < p->high; start += KEYS) {
        i64 count = next_keys(a, p, head, start, slots, keys, values);
        if (p->is_decoding)  // they then come from memory
            for (i64 j = 0; j < count; j++)
                for (i64 d = 0; d < width; d += 16) __builtin_prefetch(keys[j] + d), __builtin_prefetch(values[j] + d);
        dots(keys, count, query, width, vectors, scores);
        for (int v = 0; v < vectors; v++) {
            vec peak = peaks[v], total = {0}, *own = scores + v;
            for (i64 j = 0; j < count; j++) {
                own[j * vectors] = masked(a, capped(own[j * vectors], cap), p->positions[v], start + j);
                peak = larger(own[j * vectors], peak);
            }
            for (i64 j = 0; j < count; j++) total += own[j * vectors] = exponential(own[j * vectors] - peak);
            vec shrink = exponential(peaks[v] - peak);
            for (i64 d = 0; d < width; d++) result[d * vectors + v] *= shrink;
            peaks[v] = peak, totals[v] = totals[v] * shrink + total;
        }
        weigh(values, count, scores, width, vectors, result);
    }
}

INLINE void forward_panel(const Attention *a, const Panel *p, i64 head, float scale, float cap, int vectors) {
    vec query[a->width * vectors], result[a->width * vectors], peaks[2], totals[2];
    to_lanes(p, a->queries, a->width, scale, vectors, query);
    memset(result, 0, sizeof result);
    for (int lane = 0; lane < 2 * LANES; lane++) {
        ((float *)peaks)[lane] = a->sinks ? a->sinks[p->head[lane]] : -1e30f;
        ((float *)totals)[lane] = a->sinks ? 1 : 0;
    }
    // First what all see, then each sequence's own keys, with the others' lanes masked.
    Panel part = *p;
    part.high = p->shared;
    for (i64 token = p->token[0];; token++) {
        attend_to_keys(a, &part, head, query, cap, vectors, result, peaks, totals);
        if (p->shared == p->high || token > p->token[p->rows - 1]) break;
        part.pages = a->pages + a->tables[token];
        part.low = MAX(p->shared, a->positions[token] - a->window + 1), part.high = a->positions[token] + 1;
        for (int lane = 0; lane < 2 * LANES; lane++)
            part.positions[lane / LANES][lane % LANES] = p->token[lane] == token ? a->positions[token] : -1;
    }
    from_lanes(a, p, result, (vec[]){1 / totals[0], 1 / totals[1]}, vectors, a->outputs);
    for (i64 lane = 0; a->log_totals && lane < p->rows; lane++)
        a->log_totals[p->head[lane] * a->tokens + p->token[lane]] =
            ((float *)peaks)[lane] + logf(((float *)totals)[lane]);
}

void attend(i64 threads, const Attention *a, double scale, double cap) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 head = 0; head < a->heads; head++)
        for (i64 index = 0; index < a->tile_count; index++) {
            i64 first = a->tiles[2 * index], rows = a->tiles[2 * index + 1] * a->group;
            for (i64 row = 0; row < rows; row += 2 * LANES) {
                Panel p = panel_at(a, head, first, row, MIN(2 * LANES, rows - row));
                if (p.rows > LANES) forward_panel(a, &p, head, scale, cap, 2);
                else forward_panel(a, &p, head, scale, cap, 1);
            }
        }
}

// Neighbours that decode, and whose keys are mostly the same, become one tile, which reads those keys once.
static i64 join_tiles(const Attention *a, i64 threads, i64 *tiles) {
    i64 count = 0, most = MIN(2 * LANES / a->group, a->tokens * a->heads / threads);
    for (i64 first = 0, next = 1; first < a->tokens; first = next++) {
        while (next < MIN(a->tokens, first + most) && 3 * shared_keys(a, first, next) > 2 * a->positions[next]) next++;
        tiles[2 * count] = first, tiles[2 * count++ + 1] = next - first;
    }
    return count;
}

// Writes the pass's keys and values to the cache at `address`, and attends to that. Latents have no values.
void attend_cached(
    i64 threads, const Attention *pass, float *const *address, const i64 *slots, double scale, double cap
) {
    Attention cached = *pass, *a = &cached;
    Heads fresh[] = {a->keys, a->values};
    i64 head_stride = *slots * a->width, parts = a->values.data ? 2 : 1;
    for (i64 token = 0; token < a->tokens; token++) {
        float *to = *address + slot_of(a, a->pages + a->tables[token], a->positions[token]) * a->width;
        for (i64 part = 0; part < parts; part++)
            for (i64 head = 0; head < a->heads; head++)
                memcpy(to + (part * a->heads + head) * head_stride, row_of(fresh[part], head, token), 4 * a->width);
    }
    a->keys = (Heads){*address, head_stride, a->width};
    a->values = (Heads){*address + (parts - 1) * a->heads * head_stride, head_stride, a->width};
    i64 tiles[2 * a->tile_count];
    if (a->tile_count == a->tokens) a->tile_count = join_tiles(a, threads, tiles), a->tiles = tiles;
    attend(threads, a, scale, cap);
}

// to[slots[j]] += the sum over the panel's rows of weights[j][row] * rows[row]
INLINE void add_to_keys(
    const vec *weights, i64 count, const i64 *slots, const vec *rows, i64 depth, i64 padded, vec *to
) {
    for (i64 j = 0; j < count; j += WIDE_ROWS) {
        const float *own[WIDE_ROWS];
        vec sums[2 * WIDE_ROWS];
        UNROLLED for (int r = 0; r < WIDE_ROWS; r++) own[r] = (const float *)(weights + 2 * MIN(j + r, count - 1));
        for (i64 d = 0; d < padded; d += 2) {
            tile(own, rows + d, padded, depth, 2, 0, sums);
            UNROLLED for (int r = 0; r < WIDE_ROWS; r++)
                if (j + r < count)
                    UNROLLED for (int v = 0; v < 2; v++) to[slots[j + r] * padded + d + v] += sums[2 * r + v];
        }
    }
}

static void backward_panel(
    const Attention *a, const Panel *p, i64 head, float scale, float cap, Heads grads, float *query_grads,
    vec *key_grads, vec *value_grads, i64 padded
) {
    i64 width = a->width, slots[KEYS];
    vec query[2 * width], grad[2 * width], result[2 * width], odds[2 * KEYS], slopes[2 * KEYS];
    vec query_rows[2 * LANES * padded], grad_rows[2 * LANES * padded], log_totals[2] = {0}, means[2] = {0};
    const float *keys[KEYS], *values[KEYS];
    to_lanes(p, a->queries, width, scale, 2, query);
    to_lanes(p, grads, width, 1, 2, grad);
    memset(result, 0, sizeof result);
    for (i64 lane = 0; lane < p->rows; lane++) {
        i64 own = p->head[lane], token = p->token[lane];
        const float *output = a->outputs + (token * a->heads * a->group + own) * width;
        vec mean = {0};
        for (i64 v = 0, d = 0; v < padded; v++, d += LANES) {
            query_rows[lane * padded + v] = load(row_of(a->queries, own, token) + d, width - d, 0) * scale;
            grad_rows[lane * padded + v] = load(row_of(grads, own, token) + d, width - d, 0);
            mean += grad_rows[lane * padded + v] * load(output + d, width - d, 0);
        }
        ((float *)means)[lane] = sum_of(mean);
        ((float *)log_totals)[lane] = a->log_totals[own * a->tokens + token];
    }
    for (i64 start = p->low; start < p->high; start += KEYS) {
        i64 count = next_keys(a, p, head, start, slots, keys, values);
        dots(keys, count, query, width, 2, odds);
        dots(values, count, grad, width, 2, slopes);
        for (i64 j = 0; j < 2 * count; j++) {
            vec score = capped(odds[j], cap);
            odds[j] = exponential(masked(a, score, p->positions[j % 2], start + j / 2) - log_totals[j % 2]);
            slopes[j] = odds[j] * (slopes[j] - means[j % 2]);
            if (cap) slopes[j] *= 1 - score * score / (cap * cap);
        }
        weigh(keys, count, slopes, width, 2, result);
        add_to_keys(slopes, count, slots, query_rows, p->rows, padded, key_grads);
        add_to_keys(odds, count, slots, grad_rows, p->rows, padded, value_grads);
    }
    from_lanes(a, p, result, (vec[]){spread(scale), spread(scale)}, 2, query_grads);
}

// `sums` is zeros [parts, keys' and values', heads, key_count, padded_width]. The parts take the tiles in
// turn, so no two threads add to one key, and the order of the sums is fixed.
void attend_backward(
    i64 threads, const Attention *a, const float *grads, float *query_grads, float *sums, i64 parts, i64 key_count,
    i64 padded_width, double scale, double cap
) {
    Heads by_head = {grads, a->width, a->heads * a->group * a->width};
    i64 padded = padded_width / LANES, size = key_count * padded;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 head = 0; head < a->heads; head++)
        for (i64 part = 0; part < parts; part++)
            for (i64 index = part; index < a->tile_count; index += parts) {
                i64 first = a->tiles[2 * index], rows = a->tiles[2 * index + 1] * a->group;
                vec *own = (vec *)sums + (2 * part * a->heads + head) * size;
                for (i64 row = 0; row < rows; row += 2 * LANES) {
                    Panel p = panel_at(a, head, first, row, MIN(2 * LANES, rows - row));
                    backward_panel(a, &p, head, scale, cap, by_head, query_grads, own, own + a->heads * size, padded);
                }
            }
}
