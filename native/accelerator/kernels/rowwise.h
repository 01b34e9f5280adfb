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

void norm(const Operation & operation, int64_t row) {
    const Norm & op = operation.norm;
    const float * input = row_at<float>(op.input, row);
    float * out = row_at<float>(op.out, row);
    const int64_t n = op.input->ne[0], n_vectorized = n - n % lanes;

    Vec sum = {}, squares = {};
    for (int64_t at = 0; op.subtract_mean && at < n; at += lanes) sum += load(input + at, n - at);
    const float mean = hsum(sum) / n;
    for (int64_t at = 0; at < n_vectorized; at += lanes) squares += (load(input + at) - mean) * (load(input + at) - mean);
    float sum_squares = hsum(squares);
    for (int64_t at = n_vectorized; at < n; at++) sum_squares += (input[at] - mean) * (input[at] - mean);

    const float scale = op.factor / __builtin_sqrtf(sum_squares / n + op.epsilon);
    for (int64_t at = 0; at < n; at += lanes) {
        Vec x = (load(input + at, n - at) - mean) * scale;
        if (op.scale) x *= load(op.scale + at, n - at);
        if (op.shift) x += load(op.shift + at, n - at);
        store(out + at, x, n - at);
    }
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
