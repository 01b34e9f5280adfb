// Multiplies in F32: a word is one float.
#pragma once

namespace lv {
namespace {

constexpr int word_depth = 1;

// A vector of words from consecutive values, and from the same columns of consecutive rows.
LV_INLINE Ints words_along(const Vec (&values)[word_depth]) { return Ints(values[0]); }
LV_INLINE Ints words_across(const Vec (&rows)[word_depth]) { return Ints(rows[0]); }
LV_INLINE Vec dot_words(Vec sum, Ints a, Ints b) { return multiply_add(Vec(a), Vec(b), sum); }

}  // namespace
}  // namespace lv
