// Arm's number formats: F32, and signed bytes by `sdot`. A row's words are loaded four at a time.
#pragma once

#include "../kernels/number_formats.h"

namespace lv {
namespace {

template <typename Sum, int n_vectors>
LV_INLINE void add_products(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
    for (int64_t word = 0; word < panel.n_words; word += lanes) {
        Ints words[tile_rows];
        LV_UNROLL for (int row = 0; row < tile_rows; row++) words[row] = vld1q_s32(rows.words + row * rows.stride + word);
        LV_UNROLL for (int lane = 0; lane < lanes; lane++) {
            LV_UNROLL for (int v = 0; v < n_vectors; v++) {
                const Ints columns = panel.at<Ints>(word + lane, v);
                LV_UNROLL for (int row = 0; row < tile_rows; row++) sums[row][v] = dot_lane(sums[row][v], columns, words[row], lane);
            }
        }
    }
}

struct F32Format : FloatFormat {
    static constexpr int per_word = 1;

    template <Operand>
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return Ints(values[0]); }
    static LV_INLINE Ints interleave(const Vec (&rows)[per_word]) { return Ints(rows[0]); }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) { add_products(rows, panel, sums); }
};

struct SdotFormat : IntegerFormat<8> {
    template <Operand>
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) { return pack_bytes<true>(values); }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) { add_products(rows, panel, sums); }
};

// A format for probabilities, which need all eight bits. They are stored with 128 subtracted, to fit in signed bytes,
// and the panel's extra word makes up for that.
template <typename Signed>
struct UnsignedRows : Signed {
    static constexpr float max_probability = 255, max_value = 127;

    template <Operand>
    static LV_INLINE Ints pack(const Vec (&values)[4]) { return pack_bytes<false>(values) ^ Word(0x80808080); }

    static constexpr int64_t extra_words(int64_t) { return 1; }

    static LV_INLINE void finish_panel(Panel panel) {
        for (int v = 0; v < panel.stride / lanes; v++) {
            Ints sum = {};
            for (int64_t word = 0; word < panel.n_words; word++) sum = dot_lane(sum, panel.at<Ints>(word, v), broadcast_word(0x80808080), 0);
            panel.at<Ints>(panel.n_words, v) = -sum;
        }
        Signed::finish_panel(panel);
    }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Ints, n_vectors> & sums) {
        Signed::multiply(rows, panel, sums);
        LV_UNROLL for (int row = 0; row < tile_rows; row++) {
            LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row][v] += panel.at<Ints>(panel.n_words, v);
        }
    }
};

// x86/vnni_bytes.h says what these two are.
constexpr int signed_weight_offset = 0;

template <int max_weight>
struct ByteSum {
    Ints total;

    LV_INLINE void add(int word, Ints weights, const Word * input) {
        total = dot_lane(total, weights, vld1q_s32(input + word / lanes * lanes), word % lanes);
    }
};

}  // namespace
}  // namespace lv
