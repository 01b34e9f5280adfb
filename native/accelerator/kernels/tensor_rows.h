// Reads part of a tensor's row as F32.
#pragma once

#include "block_types.h"
#include "packing.h"

namespace lv {
namespace {

LV_INLINE void widen_row(const Q8_0::Block * blocks, int64_t n, float * values) {
    for (int64_t at = 0; at < n; at += group_size, blocks++) {
        const Vec scale = low_f16(broadcast_word(blocks->scale.bits));
        LV_UNROLL for (int i = 0; i < group_size; i += lanes) store(values + at + i, load(blocks->quants + i) * scale);
    }
    for (int64_t at = n; at < padded_size(n); at += lanes) store(values + at, Vec{});
}

// Writes `n` values of a row, from column `first` on, and pads them with zeros.
void read_row(const ggml_tensor * tensor, int64_t row, int64_t first, int64_t n, float * values) {
    switch (tensor->type) {
        case GGML_TYPE_F32: return widen_row(row_at<const float>(tensor, row) + first, n, values);
        case GGML_TYPE_F16: return widen_row(row_at<const f16>(tensor, row) + first, n, values);
        case GGML_TYPE_BF16: return widen_row(row_at<const bf16>(tensor, row) + first, n, values);
        default: return widen_row(row_at<const Q8_0::Block>(tensor, row) + first / group_size, n, values);
    }
}

// Returns a whole row as padded F32. The row is copied to `buffer` only if it has to be converted or padded.
LV_INLINE const float * row_as_f32(const ggml_tensor * tensor, int64_t row, float * buffer) {
    const int64_t n = tensor->ne[0];
    if (tensor->type == GGML_TYPE_F32 && n == padded_size(n)) return row_at<const float>(tensor, row);
    read_row(tensor, row, 0, n, buffer);
    return buffer;
}

}  // namespace
}  // namespace lv
