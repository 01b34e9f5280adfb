// Signed bytes by `smmla`, which multiplies two words of two rows by two words of two columns: twice the work of `sdot`.
#pragma once

#include "formats.h"

namespace lv {
namespace {

struct I8mmFormat : SdotFormat {
    // Puts each column's two words side by side. A pair of words then holds columns 0 and 1, and columns 2 and 3.
    static LV_INLINE void finish_panel(Panel panel) {
        for (int64_t word = 0; word < panel.n_words; word += 2) {
            for (int v = 0; v < panel.stride / lanes; v++) {
                const Ints first = panel.at<Ints>(word, v), second = panel.at<Ints>(word + 1, v);
                panel.at<Ints>(word, v) = vzip1q_s32(first, second), panel.at<Ints>(word + 1, v) = vzip2q_s32(first, second);
            }
        }
    }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
        Ints squares[tile_rows / 2][n_vectors][2] = {};
        for (int64_t word = 0; word < panel.n_words; word += lanes) {
            Ints pairs[tile_rows / 2][2];
            LV_UNROLL for (int pair = 0; pair < tile_rows / 2; pair++) {
                const Word * first = rows.words + 2 * pair * rows.stride + word;
                const Ints upper = vld1q_s32(first), lower = vld1q_s32(first + rows.stride);
                pairs[pair][0] = low_halves(upper, lower), pairs[pair][1] = high_halves(upper, lower);
            }
            LV_UNROLL for (int i = 0; i < lanes; i++) {
                LV_UNROLL for (int v = 0; v < n_vectors; v++) {
                    LV_UNROLL for (int pair = 0; pair < tile_rows / 2; pair++) {
                        Ints & square = squares[pair][v][i % 2];
                        square = vmmlaq_s32(square, int8x16_t(pairs[pair][i / 2]), int8x16_t(panel.at<Ints>(word + i, v)));
                    }
                }
            }
        }
        LV_UNROLL for (int pair = 0; pair < tile_rows / 2; pair++) {
            LV_UNROLL for (int v = 0; v < n_vectors; v++) {
                sums[2 * pair][v] = low_halves(squares[pair][v][0], squares[pair][v][1]);
                sums[2 * pair + 1][v] = high_halves(squares[pair][v][0], squares[pair][v][1]);
            }
        }
    }
};

}  // namespace
}  // namespace lv
