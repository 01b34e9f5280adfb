// Multiplies in BF16, and sums in F32. Compare kernels/number_formats.h.
#pragma once

#include "avx512.h"

namespace lv {
namespace {

struct Bf16Format {
    using Sum = Vec;
    static constexpr int per_word = 2;
    static constexpr bool scaled = false;

    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return Ints(_mm512_cvtne2ps_pbh(values[1], values[0])); }

    static LV_INLINE Ints interleave(const Vec (&rows)[per_word]) {
        const Ints lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
        const Ints pairs = lane | _mm512_slli_epi32(lane | broadcast_word(lanes), 16);
        return _mm512_permutexvar_epi16(pairs, pack(rows));
    }

    static LV_INLINE Sum dot(Sum sum, Ints a, Ints b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
};

}  // namespace
}  // namespace lv
