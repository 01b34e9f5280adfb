// The short convolution of a recurrent layer: each channel is mixed with its own last few values.
// Its input has a row for each channel, while the layers around it have a row for each token.
// So both building the input and convolving it transpose their data, a block at a time.
#pragma once

#include "f32_tile.h"

namespace lv {
namespace {
namespace convolution {

constexpr int64_t block_channels = 256, block_tokens = 32;

// An item is some of the channels of one sequence.
struct Channels {
    int64_t seq, first, count;

    static int64_t n_items(const ggml_tensor * input) { return input->ne[2] * ceil_div(input->ne[1], block_channels); }

    Channels(const ggml_tensor * input, int64_t item)
        : seq(item % input->ne[2]), first(item / input->ne[2] * block_channels), count(min(block_channels, input->ne[1] - first)) {}
};

void join_input(const Operation & op, Scratch, int64_t item) {
    const Channels channels(op.node, item);
    const int64_t n_kept = op.node->src[0]->ne[0], n_tokens = op.node->ne[0] - n_kept;
    const Matrix state = matrix_at(op.node->src[0], channels.seq).from(channels.first, 0);
    const Matrix tokens = matrix_at(op.node->src[1]->src[0], channels.seq).from(0, channels.first);
    const Matrix out = matrix_at(op.node, channels.seq).from(channels.first, 0);
    for (int64_t at = 0; at < n_kept; at++) {
        for (int64_t channel = 0; channel < channels.count; channel++) out[channel][at] = state[channel][at];
    }
    transpose(tokens, n_tokens, channels.count, out.from(0, n_kept));
}

Schedule schedule_input(const Operation & op) { return {{{join_input, Channels::n_items(op.node)}}}; }

struct Buffers {
    Matrix weights, window;

    Buffers(int64_t n_taps, Arena & local)
        : weights{local.allocate<float>(n_taps * block_channels), block_channels},
          window{local.allocate<float>((block_tokens + n_taps - 1) * block_channels), block_channels} {}
};

void convolve(const Operation & op, Scratch scratch, int64_t item) {
    const ggml_tensor *input = op.node->src[0], *weights = op.node->src[1];
    const int64_t n_taps = weights->ne[0], n_tokens = op.node->ne[1];
    const Channels channels(input, item);
    const Matrix out = matrix_at(op.node, channels.seq).from(0, channels.first);
    const bool has_silu = op.last != op.node;
    Arena local = {scratch.local};
    const Buffers buffers(n_taps, local);

    transpose(matrix_at(weights, 0).from(channels.first, 0), channels.count, n_taps, buffers.weights);
    for (int64_t first = 0; first < n_tokens; first += block_tokens) {
        const int64_t count = min(block_tokens, n_tokens - first);
        transpose(matrix_at(input, channels.seq).from(channels.first, first), channels.count, count + n_taps - 1, buffers.window);
        for (int64_t token = 0; token < count; token++) {
            for (int64_t at = 0; at < channels.count; at += lanes) {
                Vec sum = {};
                for (int64_t tap = 0; tap < n_taps; tap++) sum = madd(load(buffers.window[token + tap] + at), load(buffers.weights[tap] + at), sum);
                store(out[first + token] + at, has_silu ? activate(sum, silu) : sum, channels.count - at);
            }
        }
    }
}

Schedule schedule(const Operation & op) {
    Arena local;
    Buffers(op.node->src[1]->ne[0], local);
    return {{{convolve, Channels::n_items(op.node->src[0])}}, 0, local.size};
}

}  // namespace convolution
}  // namespace
}  // namespace lv
