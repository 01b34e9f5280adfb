// The steps of sampling that pass over the whole vocabulary. In NumPy each takes up to half a millisecond.
// They need no intrinsics, as compilers vectorise these loops for any processor.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bridge.h"

size_t lv_top_tokens(const float * logits, size_t count, int32_t * tokens, size_t capacity) {
    constexpr size_t block_size = 64;
    const auto is_likelier = [&](int32_t a, int32_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); };

    // `tokens` is a heap with the least likely on top. Once it is full, few blocks hold anything better.
    size_t size = 0;
    float floor = -INFINITY;
    for (size_t start = 0; start < count; start += block_size) {
        const size_t end = std::min(start + block_size, count);
        int32_t n_better = 0;
        for (size_t i = start; i < end; i++) n_better += logits[i] > floor;
        for (size_t i = start; n_better && i < end; i++) {
            if (!(logits[i] > floor)) continue;
            if (size == capacity) std::pop_heap(tokens, tokens + size--, is_likelier);
            tokens[size++] = int32_t(i);
            std::push_heap(tokens, tokens + size, is_likelier);
            if (size == capacity) floor = logits[tokens[0]];
        }
    }
    std::sort(tokens, tokens + size);
    return size;
}

void lv_softmax_weights(const float * logits, size_t count, float best, float temperature, float * weights) {
    constexpr float log2_e = 1.44269504f;
    constexpr int32_t bias = 127, mantissa_bits = 23;

    // The clamp has a loop of its own. In a single loop, GCC would branch on the comparison.
    const float scale = log2_e / temperature;
    for (size_t i = 0; i < count; i++) {
        const float exponent = (logits[i] - best) * scale;
        weights[i] = exponent > -bias ? exponent : -bias;
    }
    for (size_t i = 0; i < count; i++) {
        // The lowest exponent gives exactly zero, and no exponent gives a denormal, which would be slow.
        const int32_t biased = int32_t(weights[i] + bias), bits = biased << mantissa_bits;
        float power;
        std::memcpy(&power, &bits, sizeof power);
        // A least-squares fit of 2^x from 0 to 1, good to 1e-7.
        const float x = weights[i] - float(biased - bias);
        weights[i] = power * (1 + x * (0.69315135f + x * (0.24016413f + x * (0.05580053f + x * (0.00901657f + x * 0.00186724f)))));
    }
}
