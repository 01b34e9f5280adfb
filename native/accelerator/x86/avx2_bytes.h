// Products of bytes without VNNI. vpmaddubsw gives 16-bit sums of two products, and widening those takes a second
// multiply. So several sums are first added in 16 bits, which nearly doubles the rate. vnni_bytes.h defines the same
// names, and says what they are for.
#pragma once

#include "int16_format.h"

namespace lv {
namespace {

LV_INLINE Ints add_pairs(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    Ints pairs;
    LV_PRODUCT_ASM("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=x"(pairs) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sums;
}

LV_INLINE Ints widen(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

template <int n_vectors>
LV_INLINE void copy(const Ints (*from)[n_vectors], Ints (*to)[n_vectors]) {
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < n_vectors; v++) to[row][v] = from[row][v];
    }
}

// The rows are stored with 128 added. Each 16-bit half of a lane sums 16 products, from a run of eight words. That sum
// starts from a value that cancels the 128, and may wrap around on the way. The scales make sure that it ends in range.
struct Int8Format : IntegerFormat<8> {
    static constexpr int run_words = 8;

    template <Operand operand>
    static LV_INLINE Ints pack(const Vec (&values)[per_word]) {
        return pack_bytes(values) ^ Word(operand == Operand::rows ? 0x80808080 : 0);
    }

    template <Operand operand>
    static LV_INLINE float scale(const float * values, int64_t n) {
        // A sum of 16 products is at most the product of the two sides' L2 norms, so those are limited.
        // Rounding adds up to 2 to each norm, and 202 * 162 < 2^15.
        constexpr float max_norm = operand == Operand::rows ? 200 : 160;
        const float by_max = IntegerFormat::scale<operand>(values, n), inverse = 1 / by_max;
        Vec max_squares = {}, max_pair = broadcast(127);
        for (int64_t run = 0; run < n; run += run_words * per_word) {
            Vec squares = {};
            LV_UNROLL for (int at = 0; at < run_words * per_word; at += lanes) {
                const Vec x = load(values + run + at) * inverse;
                squares += x * x;
                // A pair that adds up to more than 128 could saturate vpmaddubsw.
                if (operand == Operand::panel) max_pair = max(max_pair, abs(x + swap_lanes<1>(x)));
            }
            squares += swap_lanes<1>(squares);
            max_squares = max(max_squares, squares + swap_lanes<4>(squares));
        }
        return by_max * hmax(max(sqrt(max_squares) / max_norm, max_pair / 127));
    }

    static constexpr int64_t extra_words(int64_t n_words) { return n_words / run_words; }

    static LV_INLINE void finish_panel(Panel panel) {
        for (int64_t run = 0; run < panel.n_words / run_words; run++) {
            for (int v = 0; v < panel.stride / lanes; v++) {
                Ints sums = {};
                LV_UNROLL for (int word = 0; word < run_words; word++) {
                    sums = add_pairs(sums, broadcast_word(0x80808080), panel.at<Ints>(run * run_words + word, v));
                }
                panel.at<Ints>(panel.n_words + run, v) = Ints(_mm256_sub_epi16(__m256i{}, __m256i(sums)));
            }
        }
    }

    template <int n_vectors>
    static LV_INLINE void multiply(Rows rows, Panel panel, TileSums<Sum, n_vectors> & sums) {
        // Hiding the 32-bit sums' address keeps them in memory, which leaves the registers to the 16-bit sums.
        TileSums<Ints, n_vectors> memory;
        auto * wide = memory;
        __asm__("" : "+r"(wide));
        copy(sums, wide);
        for (int64_t run = 0; run < panel.n_words / run_words; run++) {
            TileSums<Ints, n_vectors> halves;
            LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                LV_UNROLL for (int v = 0; v < n_vectors; v++) halves[row][v] = panel.at<Ints>(panel.n_words + run, v);
            }
            LV_UNROLL for (int word = 0; word < run_words; word++) add_word<add_pairs>(rows, panel, run * run_words + word, halves);
            LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                LV_UNROLL for (int v = 0; v < n_vectors; v++) wide[row][v] += widen(halves[row][v]);
            }
        }
        copy(wide, sums);
    }
};

constexpr int signed_weight_offset = 0;

template <int max_weight>
struct ByteSum {
    static constexpr int run_words = INT16_MAX / (2 * 127 * max_weight);
    Ints total, halves = {};

    LV_INLINE void add(int word, Ints weights, const Word * words) {
        const Ints input = broadcast_word(words[word]);
        if constexpr (max_weight > 127) {
            // Q8_0's weights are signed, so each one's sign moves to the input.
            Ints products;
            LV_PRODUCT_ASM("vpsignb %3, %2, %1\n\tvpmaddubsw %1, %4, %1\n\tvpmaddwd %5, %1, %1\n\tvpaddd %1, %0, %0"
                           : "+x"(total), "=&x"(products)
                           : "x"(input), "x"(weights), "x"(_mm256_abs_epi8(__m256i(weights))), "x"(broadcast_word(0x00010001)));
        } else {
            halves = word % run_words ? add_pairs(halves, weights, input) : Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(input)));
            if ((word + 1) % run_words == 0) total = dot_i16(total, halves, broadcast_word(0x00010001));
        }
    }
};

}  // namespace
}  // namespace lv
