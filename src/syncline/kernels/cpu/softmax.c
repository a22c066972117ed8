// Passes over logits, for training and for sampling. z is (logit - a peak) / temperature.

#include "vectors.h"

#define BLOCK 256  // as in rollout/sampling.py

typedef struct {
    float peak, total, moment;  // the sums of exp(z), and of z exp(z)
} Sums;

static Sums block_sums(const float *logits, i64 count, float temperature) {
    vec peaks = spread(-1e30f), totals = {0}, moments = {0};
    for (i64 d = 0; d < count; d += LANES) peaks = larger(load(logits + d, count - d, -1e30f), peaks);
    float peak = peak_of(peaks), coldness = 1 / temperature;
    for (i64 d = 0; d < count; d += LANES) {
        vec z = larger(spread(-1e30f), (load(logits + d, count - d, -1e30f) - peak) * coldness), odds = exponential(z);
        totals += odds, moments += odds * z;
    }
    return (Sums){peak, sum_of(totals), sum_of(moments)};
}

// Fills `blocks`, and gives the sums of the whole row.
static Sums row_sums(const float *logits, i64 width, float temperature, Sums *blocks) {
    float peak = -1e30f;
    double total = 0, moment = 0;
    for (i64 b = 0; b * BLOCK < width; b++) {
        blocks[b] = block_sums(logits + b * BLOCK, MIN(BLOCK, width - b * BLOCK), temperature);
        peak = MAX(peak, blocks[b].peak);
    }
    for (i64 b = 0; b * BLOCK < width; b++) {
        double shift = ((double)blocks[b].peak - peak) / temperature, shrink = exp(shift);
        total += shrink * blocks[b].total, moment += shrink * (blocks[b].moment + shift * blocks[b].total);
    }
    return (Sums){peak, total, moment};
}

void row_statistics(
    i64 threads, const float *logits, float *statistics, i64 rows, i64 width, i64 with_moments, double temperature
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width >= WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        Sums blocks[width / BLOCK + 1], sums = row_sums(logits + row * width, width, temperature, blocks);
        statistics[row] = sums.peak, statistics[rows + row] = sums.total;
        statistics[2 * rows + row] = with_moments ? sums.moment : 0;
    }
}

// `by_row` is [3, rows]: peaks, bases and slopes. Row r's picks are those from starts[r] to starts[r + 1].
void logits_gradient(
    i64 threads, const float *logits, float *grads, const float *by_row, const i64 *starts, const i64 *columns,
    const float *amounts, i64 rows, i64 width, double temperature, double cap
) {
    float coldness = 1 / temperature, limit = cap;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width >= WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const float *own = logits + row * width;
        float *grad = grads + row * width;
        float peak = by_row[row], base = by_row[rows + row], slope = by_row[2 * rows + row];
        for (i64 d = 0; d < width; d += LANES) {
            vec z = (load(own + d, width - d, peak) - peak) * coldness;
            store(grad + d, width - d, exponential(z) * (base + slope * z));
        }
        for (i64 pick = starts[row]; pick < starts[row + 1]; pick++)
            if (columns[pick] >= 0) grad[columns[pick]] += amounts[pick];
        if (limit)
            for (i64 d = 0; d < width; d++) grad[d] *= 1 - (own[d] / limit) * (own[d] / limit);
    }
}

static float gumbel(uint64_t stream, i64 index) {
    uint64_t bits = stream + (index + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
    return -log(-log((((bits ^ (bits >> 31)) >> 12) + 0.5) * 0x1p-52));
}

// `picks` is [samples, 4]: token, log-prob, entropy and level. A temperature of 0 is greedy.
void draw(
    i64 threads, const float *logits, const i64 *rows, const uint64_t *streams, double *picks, i64 samples, i64 width,
    double temperature
) {
    float heat = temperature ? temperature : 1;
    i64 count = (width + BLOCK - 1) / BLOCK;
#pragma omp parallel for schedule(static) num_threads(threads) if (samples * width >= WORTH_THREADS)
    for (i64 sample = 0; sample < samples; sample++) {
        const float *own = logits + rows[sample] * width;
        Sums blocks[count], sums = row_sums(own, width, heat, blocks);
        float best = -INFINITY, log_total = logf(sums.total);
        i64 first = 0;
        for (i64 b = 0; b < count; b++) {
            float score = (blocks[b].peak - sums.peak) / heat;
            if (temperature) score += logf(blocks[b].total) + gumbel(streams[sample], b);
            if (score > best) best = score, first = b * BLOCK;
        }
        i64 token = first;
        best = -INFINITY;
        for (i64 each = first; each < MIN(first + BLOCK, width); each++) {
            float score = (own[each] - sums.peak) / heat;
            if (temperature) score += gumbel(streams[sample], count + each - first);
            if (score > best) best = score, token = each;
        }
        picks[4 * sample] = token;
        picks[4 * sample + 1] = (own[token] - sums.peak) / heat - log_total;
        picks[4 * sample + 2] = log_total - sums.moment / sums.total;
        picks[4 * sample + 3] = sums.peak + (double)heat * log_total;
    }
}
