// The number formats that the register tile can multiply in. A word holds `per_word` values.
// `pack` makes words from consecutive values of one row, and `interleave` from the same column of consecutive rows.
#pragma once

namespace lv {
namespace {

struct F32Format {
    using Sum = Vec;
    static constexpr int per_word = 1;
    static constexpr bool scaled = false;

    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return Ints(values[0]); }
    static LV_INLINE Ints interleave(const Vec (&rows)[per_word]) { return Ints(rows[0]); }
    static LV_INLINE Sum dot(Sum sum, Ints a, Ints b) { return madd(Vec(a), Vec(b), sum); }
};

// Twice the throughput of F32. It needs a scale for each row, which only matmul has.
struct Int16Format {
    using Sum = Ints;
    static constexpr int per_word = 2;
    static constexpr bool scaled = true;

    // This shuffles the values within the vector. Both operands get the same shuffle, so dot products do not change.
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return pack_i16(values[0], values[1]); }
    static LV_INLINE Sum dot(Sum sum, Ints a, Ints b) { return dot_i16(sum, a, b); }

    // A row's quantisation scale. It keeps the row's L2 norm below sqrt(2^31), so no dot product can overflow.
    template <typename Element>
    static LV_INLINE float scale(const Element * values, int64_t n) {
        Vec squares = {}, max_square = {};
        for (int64_t at = 0; at < n; at += lanes) {
            const Vec x = load(values + at, n - at), square = x * x;
            squares += square;
            max_square = max(max_square, square);
        }
        const float by_norm = __builtin_sqrtf(hsum(squares)) / 46000;
        const float by_max = __builtin_sqrtf(hmax(max_square)) / 32767;
        return (by_max > by_norm ? by_max : by_norm) + 1e-20f;  // NaN stays NaN
    }
};

}  // namespace
}  // namespace lv
