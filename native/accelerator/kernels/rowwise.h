// Row-wise operations: layer and RMS norm with their scale and shift, and the cast to F16.
#pragma once

namespace lv {
namespace {
namespace rowwise {

constexpr int64_t values_per_item = 16384;

int64_t rows_per_item(const ggml_tensor * node) { return ceil_div(values_per_item, node->ne[0]); }

template <void (*compute_row)(const Operation &, int64_t)>
Schedule schedule(const Operation & operation) {
    auto run = [](const Operation & op, Scratch, int64_t item) {
        const int64_t step = rows_per_item(op.node), end = min((item + 1) * step, ggml_nrows(op.node));
        for (int64_t row = item * step; row < end; row++) compute_row(op, row);
    };
    return {{{run, ceil_div(ggml_nrows(operation.node), rows_per_item(operation.node))}}};
}

// `term` takes a vector or a single value.
template <typename Term>
LV_INLINE float sum_of(const float * values, int64_t n, Term term) {
    Vec sums[4] = {};
    int64_t at = 0;
    for (; at + 4 * lanes <= n; at += 4 * lanes) {
        LV_UNROLL for (int i = 0; i < 4; i++) sums[i] += term(load(values + at + i * lanes));
    }
    for (; at + lanes <= n; at += lanes) sums[0] += term(load(values + at));
    float sum = hsum(sums[0] + sums[1] + (sums[2] + sums[3]));
    for (; at < n; at++) sum += term(values[at]);
    return sum;
}

void norm(const Operation & operation, int64_t row) {
    const Norm & op = operation.norm;
    const float * input = row_at<float>(op.input, row);
    float * out = row_at<float>(op.out, row);
    const int64_t n = op.input->ne[0];
    const float * upcoming = input + op.input->nb[1] / sizeof(float);

    const float mean = op.subtract_mean ? sum_of(input, n, [](auto x) { return x; }) / n : 0;
    const float sum_squares = sum_of(input, n, [&](auto x) { return (x - mean) * (x - mean); });
    const float scale = op.factor / __builtin_sqrtf(sum_squares / n + op.epsilon);
    auto normalise = [&, scales = op.scale, shifts = op.shift](int64_t at, int64_t count) LV_LAMBDA {
        __builtin_prefetch(upcoming + at);
        Vec x = (load(input + at, count) - mean) * scale;
        if (scales) x *= load(scales + at, count);
        if (shifts) x += load(shifts + at, count);
        store(out + at, x, count);
    };
    int64_t at = 0;
    for (; at + lanes <= n; at += lanes) normalise(at, lanes);
    if (at < n) normalise(at, n - at);
}

void cast(const Operation & operation, int64_t row) {
    const float * input = row_at<float>(operation.node->src[0], row);
    f16 * out = row_at<f16>(operation.node, row);
    const int64_t n = operation.node->ne[0];
    prefetch(input + 8 * operation.node->src[0]->nb[1] / sizeof(float), n);  // a head's rows lie far apart
    for (int64_t at = 0; at < n; at += lanes) store(out + at, load(input + at, n - at), n - at);
}

}  // namespace rowwise
}  // namespace
}  // namespace lv
