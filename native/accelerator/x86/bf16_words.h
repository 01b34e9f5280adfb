// Multiplies in BF16, and sums in F32: a word is two values. Compare kernels/f32_words.h.
#pragma once

#include "avx512.h"

namespace lv {
namespace {

constexpr int word_depth = 2;

LV_INLINE Ints words_along(const Vec (&values)[word_depth]) { return Ints(_mm512_cvtne2ps_pbh(values[1], values[0])); }

LV_INLINE Ints words_across(const Vec (&rows)[word_depth]) {
    const Ints lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const Ints pairs = lane | _mm512_slli_epi32(lane | all_words(lanes), 16);
    return _mm512_permutexvar_epi16(pairs, words_along(rows));
}

LV_INLINE Vec dot_words(Vec sum, Ints a, Ints b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

}  // namespace
}  // namespace lv
