// The Hadamard rotation. Applied to both operands it leaves a dot product as it was, and it spreads an outlier over
// 256 values. A row then rounds well to int8 with a single scale.
#pragma once

namespace lv {
namespace {

constexpr int rotation_size = 256;

template <int distance = 1>
LV_INLINE Vec rotate_lanes(Vec v) {
    if constexpr (distance == lanes) {
        return v;
    } else {
        Vec signs;
        LV_UNROLL for (int lane = 0; lane < lanes; lane++) signs[lane] = lane & distance ? -1 : 1;
        return rotate_lanes<2 * distance>(madd(v, signs, swap_lanes<distance>(v)));
    }
}

template <int n_vectors>
LV_INLINE void store_rotated(Vec (&v)[n_vectors], float * out, int stride) {
    LV_UNROLL for (int distance = 1; distance < n_vectors; distance *= 2) {
        LV_UNROLL for (int i = 0; i < n_vectors; i++) {
            if (i & distance) continue;
            const Vec low = v[i], high = v[i + distance];
            v[i] = low + high, v[i + distance] = low - high;
        }
    }
    LV_UNROLL for (int i = 0; i < n_vectors; i++) store(out + i * stride, v[i]);
}

// A block that does not fit in registers is rotated by quarters, and then across them.
template <int size, typename ValuesAt>
LV_INLINE void rotate_block(ValuesAt values_at, int64_t first, float * out, float factor = 1 / __builtin_sqrtf(size)) {
    if constexpr (size <= vector_registers / 2 * lanes) {
        Vec v[size / lanes];
        LV_UNROLL for (int i = 0; i < size / lanes; i++) v[i] = rotate_lanes(values_at(first + i * lanes) * factor);
        store_rotated(v, out + first, lanes);
    } else {
        constexpr int quarter = size / 4;
        for (int64_t at = first; at < first + size; at += quarter) rotate_block<quarter>(values_at, at, out, factor);
        for (float * at = out + first; at < out + first + quarter; at += lanes) {
            Vec v[] = {load(at), load(at + quarter), load(at + 2 * quarter), load(at + 3 * quarter)};
            store_rotated(v, at, quarter);
        }
    }
}

// `values_at(index)` gives one vector of the row. The row is read and written up to `n` rounded up to a multiple of 16.
template <typename ValuesAt>
LV_INLINE void rotate_row(ValuesAt values_at, int64_t n, float * out) {
    int64_t at = 0;
    for (; at + rotation_size <= n; at += rotation_size) rotate_block<rotation_size>(values_at, at, out);
    for (; at + 64 <= n; at += 64) rotate_block<64>(values_at, at, out);
    for (; at < n; at += 16) rotate_block<16>(values_at, at, out);
}

}  // namespace
}  // namespace lv
