// The vector layer for AVX2, with FMA and F16C, and with or without AVX-VNNI. avx512.h says what each function does.
#pragma once

#include <immintrin.h>

#include "../kernels/common.h"

namespace lv {
namespace {

using Vec = __m256;
using Ints = int32_t __attribute__((vector_size(32)));
constexpr int lanes = 8, vector_registers = 16;

constexpr int tile_rows = 6, tile_vectors = 2;
constexpr int block_tile_rows = 4, block_tile_vectors = 2;

LV_INLINE Vec load(const float * p, int64_t n = lanes) { return load_padded<Vec>(p, n); }
LV_INLINE Vec load(const f16 * p, int64_t n = lanes) { return _mm256_cvtph_ps(load_padded<__m128i>(p, n)); }
LV_INLINE Vec load(const bf16 * p, int64_t n = lanes) {
    return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_padded<__m128i>(p, n)), 16));
}
LV_INLINE Vec load(const int8_t * p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(p))));
}
LV_INLINE __m128i narrow(Ints v) { return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1)); }
LV_INLINE void store(float * p, Vec v, int64_t n = lanes) { store_part(p, v, n); }
LV_INLINE void store(f16 * p, Vec v, int64_t n = lanes) { store_part(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT), n); }
LV_INLINE void store(int8_t * p, Ints v) { _mm_storel_epi64(reinterpret_cast<__m128i *>(p), _mm_packs_epi16(narrow(v), narrow(v))); }

LV_INLINE Vec broadcast(float x) { return _mm256_set1_ps(x); }
LV_INLINE Ints broadcast_word(Word x) { return Ints(_mm256_set1_epi32(x)); }
LV_INLINE Vec to_f32(Ints v) { return _mm256_cvtepi32_ps(__m256i(v)); }
LV_INLINE Ints to_i32(Vec v) { return Ints(_mm256_cvtps_epi32(v)); }
LV_INLINE Vec low_f16(Ints v) { return _mm256_cvtph_ps(narrow(v << 16 >> 16)); }
LV_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LV_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
LV_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
LV_INLINE Vec sqrt(Vec v) { return _mm256_sqrt_ps(v); }
LV_INLINE Vec round(Vec v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
LV_INLINE Vec ldexp(Vec v, Vec exponent) { return v * Vec((to_i32(exponent) + 127) << 23); }
LV_INLINE Vec reciprocal(Vec v) { return 1.0f / v; }
LV_INLINE unsigned not_equal_bits(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ)); }

template <int distance>
LV_INLINE Vec swap_lanes(Vec v) {
    if constexpr (distance == 4) return _mm256_permute2f128_ps(v, v, 1);
    return _mm256_shuffle_ps(v, v, distance == 1 ? 0b10'11'00'01 : 0b01'00'11'10);
}

template <typename RowAt, int n_words>
LV_INLINE void load_transposed(RowAt row, Ints (&out)[n_words]) {
    LV_UNROLL for (int first = 0; first < n_words; first += 4) {
        auto part = [&](int i) { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(row(i)) + first / 4); };
        __m256i v[4];
        LV_UNROLL for (int i = 0; i < 4; i++) v[i] = _mm256_set_m128i(part(i + 4), part(i));
        const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpackhi_epi32(v[0], v[1]);
        const __m256i c = _mm256_unpacklo_epi32(v[2], v[3]), d = _mm256_unpackhi_epi32(v[2], v[3]);
        out[first] = Ints(_mm256_unpacklo_epi64(a, c)), out[first + 1] = Ints(_mm256_unpackhi_epi64(a, c));
        out[first + 2] = Ints(_mm256_unpacklo_epi64(b, d)), out[first + 3] = Ints(_mm256_unpackhi_epi64(b, d));
    }
}

LV_INLINE Ints look_up_bytes(const int8_t * table, Ints indices) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i *>(table))), __m256i(indices)));
}

LV_INLINE __m256i narrow(Vec a, Vec b) { return _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)); }
LV_INLINE Ints pack_i16(const Vec (&v)[2]) { return Ints(_mm256_permute4x64_epi64(narrow(v[0], v[1]), 0b11'01'10'00)); }
LV_INLINE Ints pack_bytes(const Vec (&v)[4]) {
    const __m256i a = narrow(v[0], v[1]), b = narrow(v[2], v[3]), order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return Ints(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), order));
}

#ifdef __AVXVNNI__
// Without the {vex} prefix, the assembler would choose AVX-512's instructions of the same names.
LV_INLINE Ints dot_i16(Ints sum, Ints a, Ints b) {
    LV_PRODUCT_ASM("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
LV_INLINE Ints dot_u8_i8(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
    LV_PRODUCT_ASM("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sum;
}
#else
// Inline assembly, because compilers hoist the multiplies above the adds and then spill registers.
LV_INLINE Ints dot_i16(Ints sum, Ints a, Ints b) {
    Ints pairs;
    LV_PRODUCT_ASM("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(a), "x"(b));
    return sum;
}
#endif

}  // namespace
}  // namespace lv
