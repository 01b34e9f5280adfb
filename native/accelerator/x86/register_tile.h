// The inner loop on x86, where a word of each row is broadcast as it is loaded.
#pragma once

#include "../kernels/number_formats.h"

namespace lv {
namespace {

// Adds the products of one word of the inner dimension.
template <auto dot, typename Sum, int n_vectors>
LV_INLINE void add_word(Rows rows, Panel panel, int64_t word, TileSums<Sum, n_vectors> & sums) {
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        const Ints value = broadcast_word(rows.words[row * rows.stride + word]);
        LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row][v] = dot(sums[row][v], value, panel.at<Ints>(word, v));
    }
}

template <auto dot, typename Sum, int n_vectors>
LV_INLINE void add_products(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
    _Pragma("GCC unroll 2") for (int64_t word = 0; word < panel.n_words; word++) add_word<dot>(rows, panel, word, sums);
}

}  // namespace
}  // namespace lv
