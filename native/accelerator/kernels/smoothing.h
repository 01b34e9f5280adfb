// Evens out a matmul's channels before they are rounded to int8, from a sample of its own rows.
// Each input channel is multiplied by a factor that the weights are divided by. Each row then loses its component
// along the mean row, whose product is added back in F32. Subtracting the mean itself would swamp a small row.
// Any mean and factors give the same product; good ones make the rounding error smaller.
#pragma once

#include "rotation.h"
#include "tensor_rows.h"

namespace lv {
namespace {
namespace smoothing {

constexpr int64_t channels_per_item = 128;
// Odd, so that the sample does not follow one column of a picture's patches.
constexpr int64_t max_samples = 127;

struct Channels {
    float *means, *input_factors, *weight_factors;

    Channels(int64_t depth, Arena & shared)
        : means(shared.allocate<float>(round_up(depth, channels_per_item))),
          input_factors(shared.allocate<float>(round_up(depth, channels_per_item))),
          weight_factors(shared.allocate<float>(round_up(depth, channels_per_item))) {}
};

using Sample = float[max_samples][channels_per_item];

// Writes each channel's RMS to `spreads`. If `means` is given, it gets the means, and the RMS is taken about them.
void measure_tensor(const ggml_tensor * tensor, int64_t first, Sample & sample, float * spreads, float * means) {
    const int64_t n = min(channels_per_item, tensor->ne[0] - first), n_rows = ggml_nrows(tensor);
    const int64_t n_samples = min(max_samples, n_rows);
    const int64_t first_byte = ggml_row_size(tensor->type, first), n_bytes = ggml_row_size(tensor->type, n);
    for (int64_t i = 0; i < n_samples; i++) {
        prefetch(row_at<char>(tensor, (i + 8) * n_rows / n_samples) + first_byte, n_bytes);
        read_row(tensor, i * n_rows / n_samples, first, n, sample[i]);
    }
    for (int64_t at = 0; at < padded_size(n); at += lanes) {
        Vec mean = {}, squares = {};
        for (int64_t i = 0; means && i < n_samples; i++) mean += load(sample[i] + at);
        mean /= float(n_samples);
        for (int64_t i = 0; i < n_samples; i++) squares += (load(sample[i] + at) - mean) * (load(sample[i] + at) - mean);
        store(spreads + first + at, sqrt(squares / float(n_samples)));
        if (means) store(means + first + at, mean);
    }
}

// Leaves each operand's RMS in its array of factors. `balance` then turns those into the factors themselves.
void measure(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    Arena shared = {scratch.shared};
    const Channels channels(op.input->ne[0], shared);
    Sample & sample = *reinterpret_cast<Sample *>(scratch.local);
    measure_tensor(op.input, item * channels_per_item, sample, channels.input_factors, channels.means);
    measure_tensor(op.weights, item * channels_per_item, sample, channels.weight_factors, nullptr);
}

// Makes spreads relative to their mean. They get a floor, as a channel may be quiet in the sample and not elsewhere.
void normalize(float * spreads, int64_t n) {
    Vec sum = {};
    for (int64_t at = 0; at < n; at += lanes) sum += load(spreads + at);
    const float mean = hsum(sum) / n;
    const bool usable = mean > min_scale && mean < INFINITY;
    for (int64_t at = 0; at < n; at += lanes) store(spreads + at, usable ? load(spreads + at) / mean + 0.1f : broadcast(1));
}

// Scales a vector to length 1. A vector too short to have a direction becomes zero.
void make_unit(float * values, int64_t n) {
    const float largest = abs_max(values, n);
    Vec squares = {};
    for (int64_t at = 0; at < n; at += lanes) squares += (load(values + at) / largest) * (load(values + at) / largest);
    const float length = largest * __builtin_sqrtf(hsum(squares));
    for (int64_t at = 0; at < n; at += lanes) store(values + at, length > min_scale ? load(values + at) / length : Vec{});
}

void balance(const Operation & operation, Scratch scratch, int64_t) {
    const int64_t n = padded_size(operation.matmul.input->ne[0]);
    Arena shared = {scratch.shared};
    const Channels channels(n, shared);
    normalize(channels.input_factors, n);
    normalize(channels.weight_factors, n);
    for (int64_t at = 0; at < n; at += lanes) {
        // Each channel gets a pseudo-random sign, or the rotation would gather a row's common offset into one value.
        Vec signs;
        for (uint32_t lane = 0; lane < lanes; lane++) signs[lane] = (uint32_t(at + lane) * uint32_t(at + lane) * 0x9E3779B1u) >> 31 ? -1 : 1;
        const Vec factor = signs * sqrt(load(channels.weight_factors + at) / load(channels.input_factors + at));
        store(channels.input_factors + at, factor);
        store(channels.weight_factors + at, 1.0f / factor);
        store(channels.means + at, load(channels.means + at) * factor);
    }
    make_unit(channels.means, n);
}

// These two transform a padded row, and return its component along the mean.
LV_INLINE float transform_input(const Channels & channels, const float * values, int64_t n, const float * upcoming, float * out) {
    auto smoothed = [&](int64_t at) { return load(values + at) * load(channels.input_factors + at); };
    Vec products[4] = {};
    for (int64_t at = 0; at < padded_size(n); at += 4 * lanes) {
        LV_UNROLL for (int i = 0; i < 4; i++) products[i] = madd(smoothed(at + i * lanes), load(channels.means + at + i * lanes), products[i]);
    }
    const float component = hsum(products[0] + products[1] + products[2] + products[3]);
    auto centred = [&](int64_t at) {
        __builtin_prefetch(upcoming + at);  // the rotation is long enough to hide the next row's loads
        return madd(load(channels.means + at), broadcast(-component), smoothed(at));
    };
    rotate_row(centred, padded_size(n), out);
    return component;
}

LV_INLINE float transform_weights(const Channels & channels, int64_t first, float * values, int64_t n, const char * upcoming) {
    Vec products[2] = {};
    auto smoothed = [&](int64_t at) {
        __builtin_prefetch(upcoming + at * sizeof(f16));
        const Vec x = load(values + at) * load(channels.weight_factors + first + at);
        const Vec product = madd(x, load(channels.means + first + at), products[0]);
        products[0] = products[1], products[1] = product;
        return x;
    };
    rotate_row(smoothed, padded_size(n), values);
    return hsum(products[0] + products[1]);
}

}  // namespace smoothing
}  // namespace
}  // namespace lv
