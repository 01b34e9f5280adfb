// NumPy's exp takes half a millisecond for a large vocabulary without AVX-512. Compilers vectorise these loops anywhere.

#include <cstring>

#include "bridge.h"

void lv_softmax_weights(const float * logits, size_t count, float best, float temperature, float * weights) {
    constexpr float log2_e = 1.44269504f;
    constexpr int32_t bias = 127, mantissa_bits = 23;

    // As one loop, GCC would branch on the comparison.
    const float scale = log2_e / temperature;
    for (size_t i = 0; i < count; i++) {
        const float exponent = (logits[i] - best) * scale;
        weights[i] = exponent > -bias ? exponent : -bias;
    }
    for (size_t i = 0; i < count; i++) {
        // The lowest exponent gives exactly zero, and none gives a slow denormal.
        const int32_t biased = int32_t(weights[i] + bias), bits = biased << mantissa_bits;
        float power;
        std::memcpy(&power, &bits, sizeof power);
        // A least-squares fit of 2^x from 0 to 1, good to 1e-7.
        const float x = weights[i] - float(biased - bias);
        weights[i] = power * (1 + x * (0.69315135f + x * (0.24016413f + x * (0.05580053f + x * (0.00901657f + x * 0.00186724f)))));
    }
}
