// The steps between a layer's products, each in one pass over its rows.

#include "kernels.h"

#define EACH_ROW _Pragma("omp parallel for schedule(static) num_threads(threads) if (rows * width >= WORTH_THREADS)")

INLINE float inverse_rms(const float *row, i64 width, float eps) {
    vec squares = {0};
    for (i64 d = 0; d < width; d += LANES) {
        vec x = load(row + d, width - d, 0);
        squares += x * x;
    }
    return 1 / sqrtf(sum_of(squares) / width + eps);
}

void norm_forward(
    i64 threads, const float *inputs, const float *weight, float *outputs, i64 rows, i64 width, double eps
) {
    EACH_ROW for (i64 row = 0; row < rows; row++) {
        float scale = inverse_rms(inputs + row * width, width, eps);
        for (i64 d = 0; d < width; d++) outputs[row * width + d] = inputs[row * width + d] * scale * weight[d];
    }
}

// Each stripe of rows adds to its own row of `weight_grads`, which start as zeros.
void norm_backward(
    i64 threads, const float *grads, const float *inputs, const float *weight, float *restrict input_grads,
    float *restrict weight_grads, i64 stripe, i64 rows, i64 width, double eps
) {
    EACH_ROW for (i64 first = 0; first < rows; first += stripe)
        for (i64 row = first; row < MIN(first + stripe, rows); row++) {
            const float *x = inputs + row * width, *grad = grads + row * width;
            float scale = inverse_rms(x, width, eps), *weight_grad = weight_grads + first / stripe * width;
            vec along = {0};
            for (i64 d = 0; d < width; d += LANES)
                along += load(grad + d, width - d, 0) * load(weight + d, width - d, 0) * load(x + d, width - d, 0);
            float share = sum_of(along) * scale * scale / width;
            for (i64 d = 0; d < width; d++) {
                input_grads[row * width + d] = (grad[d] * weight[d] - x[d] * share) * scale;
                weight_grad[d] += grad[d] * x[d] * scale;
            }
        }
}

void swiglu_forward(
    i64 threads, const float *gates, i64 gate_stride, const float *ups, i64 up_stride, float *outputs, i64 rows,
    i64 width
) {
    EACH_ROW for (i64 row = 0; row < rows; row++)
        for (i64 d = 0; d < width; d += LANES) {
            vec gate = load(gates + row * gate_stride + d, width - d, 0);
            vec up = load(ups + row * up_stride + d, width - d, 0);
            store(outputs + row * width + d, width - d, gate * sigmoid(gate) * up);
        }
}

// `results` has the gate's gradient and the up projection's side by side.
void swiglu_backward(
    i64 threads, const float *grads, const float *gates, i64 gate_stride, const float *ups, i64 up_stride,
    float *results, i64 rows, i64 width
) {
    EACH_ROW for (i64 row = 0; row < rows; row++)
        for (i64 d = 0, left = width; left > 0; d += LANES, left -= LANES) {
            vec grad = load(grads + row * width + d, left, 0), gate = load(gates + row * gate_stride + d, left, 0);
            vec up = load(ups + row * up_stride + d, left, 0), share = sigmoid(gate);
            store(results + 2 * row * width + d, left, grad * up * share * (1 + gate * (1 - share)));
            store(results + (2 * row + 1) * width + d, left, grad * gate * share);
        }
}

// Outputs are [rows, heads, head_width]. The first 2 * half features of a head turn.
void rotate(
    i64 threads, const float *inputs, i64 head_stride, i64 row_stride, const float *cosines, const float *sines,
    float *restrict outputs, i64 rows, i64 heads, i64 head_width, i64 half, i64 direction
) {
    i64 width = heads * head_width;
    float sign = direction;
    EACH_ROW for (i64 row = 0; row < rows; row++)
        for (i64 head = 0; head < heads; head++) {
            const float *x = inputs + row * row_stride + head * head_stride;
            const float *cosine = cosines + row * 2 * half, *sine = sines + row * 2 * half;
            float *to = outputs + row * width + head * head_width;
            for (i64 d = 0; d < half; d++) to[d] = x[d] * cosine[d] - sign * x[d + half] * sine[d];
            for (i64 d = half; d < 2 * half; d++) to[d] = x[d] * cosine[d] + sign * x[d - half] * sine[d];
            for (i64 d = 2 * half; d < head_width; d++) to[d] = x[d];
        }
}
