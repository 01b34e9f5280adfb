// What the number formats share. A format says how a register tile's operands are stored and multiplied:
//
//   per_word      how many values a word holds
//   pack          makes words from consecutive values of one row or column
//   interleave    makes words from the same column of consecutive rows
//   scale         what to divide a row or column by, so that it fits
//   finish_panel  makes any last change to a packed panel, and may add `extra_words` at its end
//   multiply      computes a tile's sums. The panel's number of words is a multiple of `run_words`
//
// In attention, probabilities are scaled up to `max_probability`, and values to `max_value`.
#pragma once

#include "vector_math.h"

namespace lv {
namespace {

template <typename Sum, int n_vectors>
using TileSums = Sum[tile_rows][n_vectors];

struct PlainPanel {
    static constexpr int run_words = 4;
    static constexpr int64_t extra_words(int64_t) { return 0; }
    static LV_INLINE void finish_panel(Panel) {}
};

struct FloatFormat : PlainPanel {
    using Sum = Vec;
    static constexpr bool scaled = false, rotated = false;
    static constexpr float max_probability = 1, max_value = 1;

    template <Operand>
    static LV_INLINE float scale(const float *, int64_t) { return 1; }
};

template <int bits>
struct IntegerFormat : PlainPanel {
    using Sum = Ints;
    static constexpr int per_word = 32 / bits;
    // Eight bits are enough only once a row's outliers are spread out: see rotation.h.
    static constexpr bool scaled = true, rotated = bits == 8;

    template <Operand>
    static LV_INLINE float scale(const float * values, int64_t n) {
        return abs_max(values, n) / ((1 << (bits - 1)) - 1) + min_scale;
    }

    static LV_INLINE Ints interleave(const Vec (&rows)[per_word]) {
        Ints words = {};
        LV_UNROLL for (int i = 0; i < per_word; i++) words |= (to_i32(rows[i]) & ((1 << bits) - 1)) << (i * bits);
        return words;
    }
};

LV_INLINE Vec to_f32(Vec sums) { return sums; }

}  // namespace
}  // namespace lv
