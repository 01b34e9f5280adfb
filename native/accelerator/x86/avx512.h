// The vector layer for AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include "../kernels/common.h"

namespace lv {
namespace {

using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
constexpr int lanes = 16, vector_registers = 32;

// The sizes of the register tiles, in rows and vectors. The block tile is for matmuls with quantised weights.
constexpr int tile_rows = 6, tile_vectors = 4;
constexpr int block_tile_rows = 6, block_tile_vectors = 2;

LV_INLINE __mmask16 tail_mask(int64_t n) { return n >= lanes ? 0xFFFF : n > 0 ? (1 << n) - 1 : 0; }

// Loads and stores touch the first `n` lanes; loads zero the rest.
LV_INLINE Vec load(const float * p, int64_t n = lanes) { return _mm512_maskz_loadu_ps(tail_mask(n), p); }
LV_INLINE Vec load(const f16 * p, int64_t n = lanes) { return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(tail_mask(n), p)); }
LV_INLINE Vec load(const bf16 * p, int64_t n = lanes) {
    return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(tail_mask(n), p)), 16));
}
LV_INLINE Vec load(const int8_t * p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i *>(p))));
}
LV_INLINE void store(float * p, Vec v, int64_t n = lanes) { _mm512_mask_storeu_ps(p, tail_mask(n), v); }
LV_INLINE void store(f16 * p, Vec v, int64_t n = lanes) {
    _mm256_mask_storeu_epi16(p, tail_mask(n), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
LV_INLINE void store(int8_t * p, Ints v) { _mm_storeu_si128(reinterpret_cast<__m128i *>(p), _mm512_cvtsepi32_epi8(__m512i(v))); }

LV_INLINE Vec broadcast(float x) { return _mm512_set1_ps(x); }
LV_INLINE Ints broadcast_word(Word x) { return Ints(_mm512_set1_epi32(x)); }
LV_INLINE Vec to_f32(Ints v) { return _mm512_cvtepi32_ps(__m512i(v)); }
LV_INLINE Ints to_i32(Vec v) { return Ints(_mm512_cvtps_epi32(v)); }  // to the nearest
// The F16 value in the low half of each word.
LV_INLINE Vec low_f16(Ints v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(v))); }
LV_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LV_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }  // NaN if b is
LV_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
LV_INLINE Vec sqrt(Vec v) { return _mm512_sqrt_ps(v); }
LV_INLINE Vec round(Vec v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT); }
LV_INLINE Vec ldexp(Vec v, Vec exponent) { return _mm512_scalef_ps(v, exponent); }
LV_INLINE Vec reciprocal(Vec v) { return _mm512_rcp14_ps(v); }
// Returns a bit for each lane, which is set where `a` and `b` differ or either is NaN.
LV_INLINE unsigned not_equal_bits(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }

// Lane i gets the value of lane i ^ distance.
template <int distance>
LV_INLINE Vec swap_lanes(Vec v) {
    if constexpr (distance == 1) return _mm512_permute_ps(v, 0b10'11'00'01);
    if constexpr (distance == 2) return _mm512_permute_ps(v, 0b01'00'11'10);
    return _mm512_shuffle_f32x4(v, v, distance == 4 ? 0b10'11'00'01 : 0b01'00'11'10);
}

// Transposes the 4 x 4 words in each 128-bit part of four vectors.
LV_INLINE void transpose_4x4(__m512i * v) {
    const __m512i a = _mm512_unpacklo_epi32(v[0], v[1]), b = _mm512_unpackhi_epi32(v[0], v[1]);
    const __m512i c = _mm512_unpacklo_epi32(v[2], v[3]), d = _mm512_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm512_unpacklo_epi64(a, c), v[1] = _mm512_unpackhi_epi64(a, c);
    v[2] = _mm512_unpacklo_epi64(b, d), v[3] = _mm512_unpackhi_epi64(b, d);
}

// Reads four or eight words from each of `lanes` rows. out[w] has word w of every row.
template <typename RowAt>
LV_INLINE void load_transposed(RowAt row, Ints (&out)[4]) {
    auto part = [&](int i) { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(row(i))); };
    __m512i v[4];
    LV_UNROLL for (int i = 0; i < 4; i++) {
        const __m256i low = _mm256_set_m128i(part(i + 4), part(i)), high = _mm256_set_m128i(part(i + 12), part(i + 8));
        v[i] = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
    }
    transpose_4x4(v);
    LV_UNROLL for (int i = 0; i < 4; i++) out[i] = Ints(v[i]);
}

template <typename RowAt>
LV_INLINE void load_transposed(RowAt row, Ints (&out)[8]) {
    auto part = [&](int i) { return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(row(i))); };
    __m512i v[8];
    LV_UNROLL for (int i = 0; i < 8; i++) {
        const int first = i < 4 ? i : i + 4;
        v[i] = _mm512_inserti64x4(_mm512_castsi256_si512(part(first)), part(first + 4), 1);
    }
    transpose_4x4(v);
    transpose_4x4(v + 4);
    LV_UNROLL for (int i = 0; i < 4; i++) {
        out[i] = Ints(_mm512_shuffle_i32x4(v[i], v[i + 4], 0b10'00'10'00));
        out[i + 4] = Ints(_mm512_shuffle_i32x4(v[i], v[i + 4], 0b11'01'11'01));
    }
}

// Replaces each byte, which is below 16, with that entry of the table.
LV_INLINE Ints look_up_bytes(const int8_t * table, Ints indices) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i *>(table))), __m512i(indices)));
}

// These round, saturate, and keep the values' order.
LV_INLINE __m512i narrow(Vec a, Vec b) { return _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)); }
LV_INLINE Ints pack_i16(const Vec (&v)[2]) {
    return Ints(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), narrow(v[0], v[1])));
}
LV_INLINE Ints pack_bytes(const Vec (&v)[4]) {
    const __m512i a = narrow(v[0], v[1]), b = narrow(v[2], v[3]);
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return Ints(_mm512_permutexvar_epi32(order, _mm512_packs_epi16(a, b)));
}

// Inline assembly, because GCC copies each sum to another register and back around the intrinsics.
LV_INLINE Ints dot_i16(Ints sum, Ints a, Ints b) {
    LV_PRODUCT_ASM("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
LV_INLINE Ints dot_u8_i8(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
    LV_PRODUCT_ASM("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

}  // namespace
}  // namespace lv
