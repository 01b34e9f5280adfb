// 16-bit products with a quarter fewer multiplies, for processors whose adders would otherwise be idle. By Winograd's identity,
//
//   x0 * y0 + x1 * y1 = (x0 + y1) * (x1 + y0) - x0 * x1 - y0 * y1
//
// and the last two terms each belong to one operand, so a tile needs them only once for each row and column.
// Every other vector of a tile is computed that way, which keeps the multipliers and the adders equally busy.
// The sums may wrap around on the way, and end exact. The only cost is one bit of a row's largest value.
#pragma once

#include "int16_format.h"

namespace lv {
namespace {

struct WinogradFormat : Int16Format {
    // Two values must add up within 16 bits.
    template <Operand>
    static LV_INLINE float scale(const float * values, int64_t n) { return scale_to(INT16_MAX / 2, values, n); }

    // The extra word is each column's -y0 * y1.
    static constexpr int64_t extra_words(int64_t) { return 1; }

    static LV_INLINE void finish_panel(Panel panel) {
        for (int v = 0; v < panel.stride / lanes; v++) {
            Ints sums[2] = {};
            for (int64_t word = 0; word < panel.n_words; word += 4) {
                LV_UNROLL for (int i = 0; i < 2; i++) sums[i] = dot_i16(sums[i], panel.at<Ints>(word + 2 * i, v), panel.at<Ints>(word + 2 * i + 1, v));
            }
            panel.at<Ints>(panel.n_words, v) = -(sums[0] + sums[1]);
        }
    }

    // Each row's x0 * x1, in every lane. A row is padded with zeros to whole vectors.
    static LV_INLINE void multiply_neighbours(Rows rows, int64_t n_words, Ints (&products)[tile_rows]) {
        LV_UNROLL for (Ints & product : products) product = Ints{};
        for (int64_t word = 0; word < n_words; word += lanes) {
            LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                const Ints words = *reinterpret_cast<const Ints *>(rows.words + row * rows.stride + word);
                products[row] = dot_i16(products[row], words, Ints(_mm512_srli_epi64(__m512i(words), 32)));
            }
        }
        LV_UNROLL for (Ints & product : products) {
            product += Ints(swap_lanes<8>(Vec(product)));
            product += Ints(swap_lanes<4>(Vec(product)));
            product += Ints(swap_lanes<2>(Vec(product)));
            product = Ints(swap_lanes<1>(Vec(product))) | product;  // the odd lanes are zero
        }
    }

    static LV_INLINE Ints add_halves(Ints a, Ints b) { return Ints(_mm512_add_epi16(__m512i(a), __m512i(b))); }

    // The registers hold the operands of only two vectors at a time.
    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
        Ints neighbours[tile_rows];
        multiply_neighbours(rows, panel.n_words, neighbours);
        LV_UNROLL for (int row = 0; row < tile_rows; row++) {
            LV_UNROLL for (int v = 0; v < n_vectors; v += 2) sums[row][v] = panel.at<Ints>(panel.n_words, v) - neighbours[row];
        }
        for (int64_t word = 0; word < panel.n_words; word += 2) {
            LV_UNROLL for (int v = 0; v < n_vectors; v += 2) {
                __asm__ volatile("" ::: "memory");  // otherwise the compiler keeps the rows' words, and spills sums
                LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                    const Word * words = rows.words + row * rows.stride + word;
                    const Ints x0 = broadcast_word(words[0]), x1 = broadcast_word(words[1]);
                    if (v + 1 < n_vectors) sums[row][v + 1] = dot_i16(dot_i16(sums[row][v + 1], x0, panel.at<Ints>(word, v + 1)), x1, panel.at<Ints>(word + 1, v + 1));
                    sums[row][v] = dot_i16(sums[row][v], add_halves(x0, panel.at<Ints>(word + 1, v)), add_halves(x1, panel.at<Ints>(word, v)));
                }
            }
        }
    }
};

}  // namespace
}  // namespace lv
