// The number formats that the register tile can multiply in. A word holds `depth` values.
// `along` makes a vector of words from consecutive values, and `across` from the same columns of consecutive rows.
#pragma once

namespace lv {
namespace {

struct F32Words {
    using Sum = Vec;
    static constexpr int depth = 1;
    static constexpr bool scaled = false;

    static LV_INLINE Ints along(const Vec (&values)[depth]) { return Ints(values[0]); }
    static LV_INLINE Ints across(const Vec (&rows)[depth]) { return Ints(rows[0]); }
    static LV_INLINE Sum dot(Sum sum, Ints a, Ints b) { return multiply_add(Vec(a), Vec(b), sum); }
};

// Twice the work of F32 in each multiply. Every row has its own scale, so this is for matmul alone.
struct Int16Words {
    using Sum = Ints;
    static constexpr int depth = 2;
    static constexpr bool scaled = true;

    // The order within the vector is shuffled, but alike for both operands.
    static LV_INLINE Ints along(const Vec (&values)[depth]) { return to_shorts(values[0], values[1]); }
    static LV_INLINE Sum dot(Sum sum, Ints a, Ints b) { return dot_shorts(sum, a, b); }

    // What one unit stands for. No row is then longer than sqrt(2^31), so no dot product can overflow.
    template <typename Element>
    static LV_INLINE float unit(const Element * values, int64_t n) {
        Vec squares = {}, largest = {};
        for (int64_t at = 0; at < n; at += lanes) {
            const Vec x = load(values + at, n - at), square = x * x;
            squares += square;
            largest = larger(largest, square);
        }
        const float by_length = __builtin_sqrtf(sum_of(squares)) / 46000;
        const float by_largest = __builtin_sqrtf(largest_of(largest)) / 32767;
        return (by_largest > by_length ? by_largest : by_length) + 1e-20f;  // NaN stays NaN
    }
};

}  // namespace
}  // namespace lv
