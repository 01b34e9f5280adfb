// Multiplies in BF16, and sums in F32.
#pragma once

#include "register_tile.h"

namespace lv {
namespace {

struct Bf16Format : FloatFormat {
    static constexpr int per_word = 2;

    template <Operand>
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return Ints(_mm512_cvtne2ps_pbh(values[1], values[0])); }

    static LV_INLINE Ints interleave(const Vec (&rows)[per_word]) {
        const Ints lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return Ints(_mm512_permutexvar_epi16(__m512i(lane | (lane + lanes) << 16), __m512i(pack<Operand::panel>(rows))));
    }

    static LV_INLINE Sum dot(Sum sum, Ints a, Ints b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
        add_products<dot>(rows, panel, sums);
    }
};

}  // namespace
}  // namespace lv
