// The vector layer for 64-bit Arm. x86/avx512.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "../kernels/common.h"

namespace lv {
namespace {

using Vec = float32x4_t;
using Ints = int32x4_t;
constexpr int lanes = 4, vector_registers = 32;

constexpr int tile_rows = 4, tile_vectors = 4;
constexpr int block_tile_rows = 4, block_tile_vectors = 2;

LV_INLINE Vec load(const float * p, int64_t n = lanes) { return load_padded<Vec>(p, n); }
LV_INLINE Vec load(const f16 * p, int64_t n = lanes) { return vcvt_f32_f16(vreinterpret_f16_u16(load_padded<uint16x4_t>(p, n))); }
LV_INLINE Vec load(const bf16 * p, int64_t n = lanes) { return Vec(vshll_n_u16(load_padded<uint16x4_t>(p, n), 16)); }
LV_INLINE Vec load(const int8_t * p) {
    const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load_padded<Word>(p, lanes)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
LV_INLINE int16x8_t narrow(Ints a, Ints b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
LV_INLINE void store(float * p, Vec v, int64_t n = lanes) { store_part(p, v, n); }
LV_INLINE void store(f16 * p, Vec v, int64_t n = lanes) { store_part(p, vreinterpret_u16_f16(vcvt_f16_f32(v)), n); }
LV_INLINE void store(int8_t * p, Ints v) { store_part(p, vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(narrow(v, v))), 0), lanes); }

LV_INLINE Vec broadcast(float x) { return vdupq_n_f32(x); }
LV_INLINE Ints broadcast_word(Word x) { return vdupq_n_s32(x); }
LV_INLINE Vec to_f32(Ints v) { return vcvtq_f32_s32(v); }
LV_INLINE Ints to_i32(Vec v) { return vcvtnq_s32_f32(v); }
LV_INLINE Vec low_f16(Ints v) { return vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(v))); }
LV_INLINE Vec madd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
LV_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
LV_INLINE Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
LV_INLINE Vec sqrt(Vec v) { return vsqrtq_f32(v); }
LV_INLINE Vec round(Vec v) { return vrndnq_f32(v); }
LV_INLINE Vec ldexp(Vec v, Vec exponent) { return v * Vec((to_i32(exponent) + 127) << 23); }
LV_INLINE Vec reciprocal(Vec v) { return 1.0f / v; }
LV_INLINE unsigned not_equal_bits(Vec a, Vec b) { return vaddvq_u32(vbicq_u32(uint32x4_t{1, 2, 4, 8}, vceqq_f32(a, b))); }

template <int distance>
LV_INLINE Vec swap_lanes(Vec v) { return distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }

LV_INLINE Ints low_halves(Ints a, Ints b) { return Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b))); }
LV_INLINE Ints high_halves(Ints a, Ints b) { return Ints(vzip2q_s64(int64x2_t(a), int64x2_t(b))); }

template <typename RowAt, int n_words>
LV_INLINE void load_transposed(RowAt row, Ints (&out)[n_words]) {
    LV_UNROLL for (int first = 0; first < n_words; first += 4) {
        Ints v[4];
        LV_UNROLL for (int i = 0; i < 4; i++) std::memcpy(&v[i], reinterpret_cast<const char *>(row(i)) + first * sizeof(Word), sizeof(Ints));
        const Ints a = vzip1q_s32(v[0], v[1]), b = vzip2q_s32(v[0], v[1]), c = vzip1q_s32(v[2], v[3]), d = vzip2q_s32(v[2], v[3]);
        out[first] = low_halves(a, c), out[first + 1] = high_halves(a, c);
        out[first + 2] = low_halves(b, d), out[first + 3] = high_halves(b, d);
    }
}

LV_INLINE Ints look_up_bytes(const int8_t * table, Ints indices) { return Ints(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices))); }

template <bool is_signed>
LV_INLINE Ints pack_bytes(const Vec (&v)[4]) {
    const int16x8_t a = narrow(to_i32(v[0]), to_i32(v[1])), b = narrow(to_i32(v[2]), to_i32(v[3]));
    return is_signed ? Ints(vqmovn_high_s16(vqmovn_s16(a), b)) : Ints(vqmovun_high_s16(vqmovun_s16(a), b));
}

// These multiply each lane of `v` by one lane of `words`. The lane is a constant once the caller's loop is unrolled.
LV_INLINE Vec dot_lane(Vec sum, Ints v, Ints words, int lane) {
    switch (lane) {
        case 0: return vfmaq_laneq_f32(sum, Vec(v), Vec(words), 0);
        case 1: return vfmaq_laneq_f32(sum, Vec(v), Vec(words), 1);
        case 2: return vfmaq_laneq_f32(sum, Vec(v), Vec(words), 2);
        default: return vfmaq_laneq_f32(sum, Vec(v), Vec(words), 3);
    }
}

LV_INLINE Ints dot_lane(Ints sum, Ints v, Ints words, int lane) {
    switch (lane) {
        case 0: return vdotq_laneq_s32(sum, int8x16_t(v), int8x16_t(words), 0);
        case 1: return vdotq_laneq_s32(sum, int8x16_t(v), int8x16_t(words), 1);
        case 2: return vdotq_laneq_s32(sum, int8x16_t(v), int8x16_t(words), 2);
        default: return vdotq_laneq_s32(sum, int8x16_t(v), int8x16_t(words), 3);
    }
}

}  // namespace
}  // namespace lv
