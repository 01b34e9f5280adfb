// Products of bytes with VNNI, which multiplies unsigned bytes by signed ones.
#pragma once

#include "int16_format.h"

namespace lv {
namespace {

// The rows are the unsigned operand, and are stored with 128 added.
struct Int8Format : IntegerFormat<8> {
    template <Operand operand>
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) {
        return pack_bytes(values) ^ Word(operand == Operand::rows ? 0x80808080 : 0);
    }

    // The extra word is what each column's sum starts from, which cancels the 128.
    static constexpr int64_t extra_words(int64_t) { return 1; }

    static LV_INLINE void finish_panel(Panel panel) {
        Ints sums[tile_vectors] = {};
        for (int64_t word = 0; word < panel.n_words; word++) {
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) sums[v] = dot_u8_i8(sums[v], broadcast_word(0x80808080), panel.at<Ints>(word, v));
        }
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) panel.at<Ints>(panel.n_words, v) = -sums[v];
    }

    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, tile_vectors> & sums) {
        LV_UNROLL for (int row = 0; row < tile_rows; row++) {
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) sums[row][v] = panel.at<Ints>(panel.n_words, v);
        }
        add_products<dot_u8_i8>(rows, panel, sums);
    }
};

// What is added to Q8_0's signed weights before they are multiplied.
constexpr int signed_weight_offset = 128;

// A sum of products of quantised weights and signed inputs. `max_weight` is the weights' largest magnitude, which only
// the AVX2 version needs, as it sums in 16 bits.
template <int max_weight>
struct ByteSum {
    Ints total;

    // `word` counts from 0, and says which of the input's words to multiply.
    LV_INLINE void add(int word, Ints weights, const Word * input) { total = dot_u8_i8(total, weights, broadcast_word(input[word])); }
};

}  // namespace
}  // namespace lv
