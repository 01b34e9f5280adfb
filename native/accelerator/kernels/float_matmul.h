// Matmul with F16 or BF16 weights. Each thread packs a strip of them into its own cache, just before use:
// that costs a few percent, and keeps no second copy of the model.
#pragma once

#include "matmul.h"

namespace lv {
namespace {
namespace float_matmul {

using Words = MatmulWords;

// A strip is at most 192 KiB, to stay in the level 2 cache.
constexpr int64_t strip_width = 64, strip_words = 768;

struct Strip {
    float units[strip_width];
    Word words[strip_width * strip_words];
};

// A row's unit follows its words. An odd number of cache lines keeps a tile's rows out of each other's cache sets.
int64_t input_stride(const Matmul & op) { return (divide_up(words_for<Words>(op.input->ne[0]) + 1, 16) | 1) * 16; }
int64_t padded_rows(const Matmul & op) { return round_up(ggml_nrows(op.input), tile_rows); }
Blocks blocks(const Operation & op) { return {op, tile_rows, strip_width, 24}; }

template <typename Format = Words, typename Element>
LV_INLINE float unit_of(const Element * values, int64_t n) {
    if constexpr (Format::scaled) return Format::unit(values, n);
    return 1;
}

template <typename Element>
void copy_row(const ggml_tensor * input, int64_t row, Word * words, int64_t stride) {
    const Element * values = row_at<Element>(input, row);
    const float unit = unit_of(values, input->ne[0]);
    to_words<Words>(values, input->ne[0], words, 1 / unit);
    std::memcpy(words + stride - 1, &unit, sizeof unit);
}

void copy_input(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const int64_t stride = input_stride(op), n_rows = ggml_nrows(op.input);
    const ggml_type type = op.input->type;
    const auto copy = type == GGML_TYPE_F32 ? copy_row<float> : type == GGML_TYPE_F16 ? copy_row<Half> : copy_row<Brain>;
    for (int64_t row = item * rows_per_copy; row < least((item + 1) * rows_per_copy, padded_rows(op)); row++) {
        Word * words = reinterpret_cast<Word *>(scratch.shared) + row * stride;
        if (row < n_rows) copy(op.input, row, words, stride);
        else std::memset(words, 0, stride * sizeof(Word));
    }
}

template <typename Element>
void pack_strip(const ggml_tensor * weights, int64_t column, int64_t start, int64_t n_values, Strip & strip) {
    for (int64_t offset = 0; offset < strip_width; offset += lanes) {
        const Element * rows[lanes];
        for (int i = 0; i < lanes; i++) {
            const int64_t row = column + offset + i;
            rows[i] = row < weights->ne[1] ? row_at<Element>(weights, row, 0, 0) + start : nullptr;
            strip.units[offset + i] = rows[i] ? unit_of(rows[i], n_values) : 1;
        }
        Word * panel = strip.words + (offset - offset % panel_width) * words_for<Words>(n_values);
        pack_columns<Words>(rows, n_values, panel + offset % panel_width, 1.0f / load(strip.units + offset));
    }
}

__attribute__((noinline)) void multiply_tile(const Word * rows, int64_t stride, const Word * panel, int64_t n_words,
                                             Words::Sum * sums) {
    Tile<Words, tile_vectors> tile;
    tile.accumulate(rows, stride, panel, n_words);
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) sums[row * tile_vectors + v] = tile.sums[row][v];
    }
}

// From whole numbers back to floats, in place.
LV_INLINE void unscale(Vec * sums, const Word * row_units, int64_t stride, const float * column_units) {
    for (int row = 0; row < tile_rows; row++) {
        for (int v = 0; v < tile_vectors; v++, sums++) {
            *sums = to_floats(Ints(*sums)) * load(column_units + v * lanes) * Vec(all_words(row_units[row * stride]));
        }
    }
}

void multiply(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const Block block = blocks(operation)[item];
    const int64_t depth = op.input->ne[0], stride = input_stride(op);
    const int64_t n_passes = divide_up(words_for<Words>(depth), strip_words);
    const int64_t pass_depth = round_up(divide_up(depth, n_passes), lanes * Words::depth);
    const auto pack = op.weights->type == GGML_TYPE_F16 ? pack_strip<Half> : pack_strip<Brain>;
    Strip & strip = *reinterpret_cast<Strip *>(scratch.own);

    for (int64_t column = block.column; column < block.end_column; column += strip_width) {
        const int64_t n_columns = least(strip_width, block.end_column - column);
        for (int64_t start = 0; start < depth; start += pass_depth) {
            const int64_t n_values = least(pass_depth, depth - start), n_words = words_for<Words>(n_values);
            const Pass pass = {start == 0, start + n_values == depth};
            pack(op.weights, column, start, n_values, strip);

            for (int64_t row = block.row; row < block.end_row; row += tile_rows) {
                const int64_t n_rows = least(tile_rows, block.end_row - row);
                const Word * input = reinterpret_cast<Word *>(scratch.shared) + row * stride;
                prefetch_output(op, row, n_rows, column, n_columns);
                for (int64_t offset = 0; offset < n_columns; offset += panel_width) {
                    Vec sums[tile_rows * tile_vectors];
                    multiply_tile(input + start / Words::depth, stride, strip.words + offset * n_words, n_words,
                                  reinterpret_cast<Words::Sum *>(sums));
                    if (Words::scaled) unscale(sums, input + stride - 1, stride, strip.units + offset);
                    store_sums(op, pass, sums, tile_vectors, row, n_rows, column + offset);
                }
            }
        }
    }
}

Schedule schedule(const Operation & operation) {
    const int64_t n_rows = padded_rows(operation.matmul);
    return {{{copy_input, divide_up(n_rows, rows_per_copy)}, {multiply, blocks(operation).count()}},
            n_rows * input_stride(operation.matmul) * sizeof(Word),
            sizeof(Strip)};
}

}  // namespace float_matmul
}  // namespace
}  // namespace lv
