// The vector layer for AVX2, with FMA and F16C. avx512.h says what each function does.
#pragma once

#include <immintrin.h>

#include "../kernels/common.h"

namespace lv {
namespace {

using Vec = __m256;
using Ints = __m256i;
constexpr int lanes = 8;

constexpr int tile_rows = 6, tile_vectors = 2;
constexpr int q8_tile_rows = 4, q8_tile_vectors = 1;

template <typename Vector, typename Element>
LV_INLINE Vector load_bits(const Element * p, int64_t n) {
    Vector v;
    if (n >= lanes) {
        std::memcpy(&v, p, sizeof v);
        return v;
    }
    Element padded[lanes] = {};
    if (n > 0) std::memcpy(padded, p, n * sizeof(Element));
    std::memcpy(&v, padded, sizeof v);
    return v;
}

template <typename Vector, typename Element>
LV_INLINE void store_bits(Element * p, Vector v, int64_t n) {
    if (n >= lanes) {
        std::memcpy(p, &v, sizeof v);
    } else if (n > 0) {
        const Vector spilled = v;
        std::memcpy(p, &spilled, n * sizeof(Element));
    }
}

LV_INLINE Vec load(const float * p, int64_t n = lanes) { return load_bits<Vec>(p, n); }
LV_INLINE Vec load(const f16 * p, int64_t n = lanes) { return _mm256_cvtph_ps(load_bits<__m128i>(p, n)); }
LV_INLINE Vec load(const bf16 * p, int64_t n = lanes) {
    return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits<__m128i>(p, n)), 16));
}
LV_INLINE void store(float * p, Vec v, int64_t n = lanes) { store_bits(p, v, n); }
LV_INLINE void store(f16 * p, Vec v, int64_t n = lanes) { store_bits(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT), n); }
LV_INLINE void store_i8(int8_t * p, Vec v) {
    const Ints whole = _mm256_cvtps_epi32(v);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i *>(p), _mm_packs_epi16(shorts, shorts));
}

LV_INLINE Vec broadcast(float x) { return _mm256_set1_ps(x); }
LV_INLINE Ints broadcast_word(Word x) { return _mm256_set1_epi32(x); }
LV_INLINE Vec to_f32(Ints v) { return _mm256_cvtepi32_ps(v); }
LV_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LV_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
LV_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
LV_INLINE Vec round(Vec v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
LV_INLINE Vec ldexp(Vec v, Vec exponent) {
    return v * Vec(_mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(exponent), broadcast_word(127)), 23));
}
LV_INLINE Vec reciprocal(Vec v) { return 1.0f / v; }

template <typename Combine>
LV_INLINE float reduce(Vec v, Combine combine) {
    v = combine(v, _mm256_permute2f128_ps(v, v, 1));
    v = combine(v, _mm256_permute_ps(v, 0b01'00'11'10));
    return combine(v, _mm256_movehdup_ps(v))[0];
}
LV_INLINE float hsum(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
LV_INLINE float hmax(Vec v) { return reduce(v, [](Vec a, Vec b) { return max(a, b); }); }
LV_INLINE unsigned not_equal_bits(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ)); }

LV_INLINE void transpose_4x4(Ints * v) {
    const Ints a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpackhi_epi32(v[0], v[1]);
    const Ints c = _mm256_unpacklo_epi32(v[2], v[3]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, c), v[1] = _mm256_unpackhi_epi64(a, c);
    v[2] = _mm256_unpacklo_epi64(b, d), v[3] = _mm256_unpackhi_epi64(b, d);
}

template <typename RowAt>
LV_INLINE void load_transposed(RowAt row, Ints (&out)[8]) {
    LV_UNROLL for (int i = 0; i < 8; i++) {
        const auto * low = static_cast<const __m128i *>(row(i % 4)) + i / 4;
        const auto * high = static_cast<const __m128i *>(row(i % 4 + 4)) + i / 4;
        out[i] = _mm256_loadu2_m128i(high, low);
    }
    transpose_4x4(out);
    transpose_4x4(out + 4);
}

LV_INLINE Ints pack_i16(Vec a, Vec b) { return _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)); }
// Inline assembly, because compilers hoist the multiplies above the adds and then spill registers.
LV_INLINE Ints dot_i16(Ints sum, Ints a, Ints b) {
    Ints pairs;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(a), "x"(b));
    return sum;
}

// Unsigned weights with an offset could saturate vpmaddubsw, so each weight's sign is moved to the input instead.
constexpr int q8_weight_offset = 0;
LV_INLINE Ints offset_weights(Ints weights) { return weights; }
LV_INLINE Ints dot_i8(Ints sum, Ints weights, Ints input) {
    const Ints pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(input, weights));
    return _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

}  // namespace
}  // namespace lv
