// The vector layer for AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include "../kernels/common.h"

namespace lv {
namespace {

using Vec = __m512;
using Ints = __m512i;
constexpr int lanes = 16;

// Register tiles, as rows by vectors.
constexpr int tile_rows = 6, tile_vectors = 4;
constexpr int q8_tile_rows = 6, q8_tile_vectors = 2;

LV_INLINE __mmask16 tail_mask(int64_t n) { return n >= lanes ? 0xFFFF : n > 0 ? (1 << n) - 1 : 0; }

// Loads and stores touch the first `n` lanes; loads zero the rest.
LV_INLINE Vec load(const float * p, int64_t n = lanes) { return _mm512_maskz_loadu_ps(tail_mask(n), p); }
LV_INLINE Vec load(const f16 * p, int64_t n = lanes) { return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(tail_mask(n), p)); }
LV_INLINE Vec load(const bf16 * p, int64_t n = lanes) {
    return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(tail_mask(n), p)), 16));
}
LV_INLINE void store(float * p, Vec v, int64_t n = lanes) { _mm512_mask_storeu_ps(p, tail_mask(n), v); }
LV_INLINE void store(f16 * p, Vec v, int64_t n = lanes) {
    _mm256_mask_storeu_epi16(p, tail_mask(n), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
LV_INLINE void store_i8(int8_t * p, Vec v) {
    _mm_storeu_si128(reinterpret_cast<__m128i *>(p), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(v)));
}

LV_INLINE Vec broadcast(float x) { return _mm512_set1_ps(x); }
LV_INLINE Ints broadcast_word(Word x) { return _mm512_set1_epi32(x); }
LV_INLINE Vec to_f32(Ints v) { return _mm512_cvtepi32_ps(v); }
LV_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LV_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }  // returns b if either is NaN
LV_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
LV_INLINE Vec round(Vec v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT); }
LV_INLINE Vec ldexp(Vec v, Vec exponent) { return _mm512_scalef_ps(v, exponent); }
LV_INLINE Vec reciprocal(Vec v) { return _mm512_rcp14_ps(v); }
LV_INLINE float hsum(Vec v) { return _mm512_reduce_add_ps(v); }
LV_INLINE float hmax(Vec v) { return _mm512_reduce_max_ps(v); }
// One bit for each lane.
LV_INLINE unsigned not_equal_bits(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }

// Transposes the 4 x 4 words in each 128-bit part of four vectors.
LV_INLINE void transpose_4x4(Ints * v) {
    const Ints a = _mm512_unpacklo_epi32(v[0], v[1]), b = _mm512_unpackhi_epi32(v[0], v[1]);
    const Ints c = _mm512_unpacklo_epi32(v[2], v[3]), d = _mm512_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm512_unpacklo_epi64(a, c), v[1] = _mm512_unpackhi_epi64(a, c);
    v[2] = _mm512_unpacklo_epi64(b, d), v[3] = _mm512_unpackhi_epi64(b, d);
}

// Reads eight words from each of `lanes` rows. out[w] has word w of every row.
template <typename RowAt>
LV_INLINE void load_transposed(RowAt row, Ints (&out)[8]) {
    Ints v[8];
    LV_UNROLL for (int i = 0; i < 8; i++) {
        const int first = i < 4 ? i : i + 4;
        const __m256i low = _mm256_loadu_si256(static_cast<const __m256i *>(row(first)));
        const __m256i high = _mm256_loadu_si256(static_cast<const __m256i *>(row(first + 4)));
        v[i] = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
    }
    transpose_4x4(v);
    transpose_4x4(v + 4);
    LV_UNROLL for (int i = 0; i < 4; i++) {
        out[i] = _mm512_shuffle_i32x4(v[i], v[i + 4], 0b10'00'10'00);
        out[i + 4] = _mm512_shuffle_i32x4(v[i], v[i + 4], 0b11'01'11'01);
    }
}

LV_INLINE Ints pack_i16(Vec a, Vec b) { return _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)); }
// Inline assembly, because GCC copies each sum to another register and back around the intrinsic.
LV_INLINE Ints dot_i16(Ints sum, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// VNNI multiplies unsigned by signed bytes, so weights are stored with this added.
constexpr int q8_weight_offset = 128;
LV_INLINE Ints offset_weights(Ints weights) { return weights ^ _mm512_set1_epi8(-128); }
LV_INLINE Ints dot_i8(Ints sum, Ints weights, Ints input) { return _mm512_dpbusd_epi32(sum, weights, input); }

}  // namespace
}  // namespace lv
