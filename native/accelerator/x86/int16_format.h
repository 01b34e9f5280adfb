// Multiplies 16-bit integers, at twice the rate of F32.
#pragma once

#include "register_tile.h"

namespace lv {
namespace {

struct Int16Format : IntegerFormat<16> {
    // With these limits, the sum of probability times value over a block of 128 keys fits in 31 bits.
    static constexpr float max_probability = 8191, max_value = 2047;

    template <Operand>
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return pack_i16(values); }

    template <Operand>
    static LV_INLINE float scale(const float * values, int64_t n) { return scale_to(INT16_MAX, values, n); }

    // The scale also keeps the row's L2 norm below sqrt(2^31), so that no dot product can overflow.
    static LV_INLINE float scale_to(int max_value, const float * values, int64_t n) {
        const float by_max = abs_max(values, n) / max_value + min_scale, inverse = 1 / by_max;
        Vec squares[4] = {};
        for (int64_t at = 0; at < n; at += 4 * lanes) {
            LV_UNROLL for (int i = 0; i < 4; i++) {
                const Vec x = load(values + at + i * lanes) * inverse;
                squares[i] += x * x;
            }
        }
        const float excess = __builtin_sqrtf(hsum(squares[0] + squares[1] + (squares[2] + squares[3]))) / 46000;
        return excess > 1 ? by_max * excess : by_max;
    }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
        add_products<dot_i16>(rows, panel, sums);
    }
};

}  // namespace
}  // namespace lv
