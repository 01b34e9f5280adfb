// Matmul with F16 or BF16 weights. Each thread packs a strip of them into its own cache, just before use:
// that costs a few percent, and keeps no second copy of the model.
#pragma once

#include "matmul.h"

namespace lv {
namespace {
namespace float_matmul {

// A strip is at most 192 KiB, to stay in the level 2 cache.
constexpr int64_t strip_width = 64, strip_words = 768;

// An odd number of cache lines keeps a tile's rows out of each other's cache sets.
int64_t input_stride(const Matmul & op) { return (divide_up(words_for(op.input->ne[0]), 16) | 1) * 16; }
int64_t padded_rows(const Matmul & op) { return round_up(ggml_nrows(op.input), tile_rows); }
Blocks blocks(const Operation & op) { return {op, tile_rows, strip_width, 24}; }

void copy_input(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const int64_t depth = op.input->ne[0], stride = input_stride(op), n_rows = ggml_nrows(op.input);
    for (int64_t row = item * rows_per_copy; row < least((item + 1) * rows_per_copy, padded_rows(op)); row++) {
        Word * words = reinterpret_cast<Word *>(scratch.shared) + row * stride;
        if (row >= n_rows) std::memset(words, 0, stride * sizeof(Word));
        else if (op.input->type == GGML_TYPE_F32) to_words(row_at<float>(op.input, row), depth, words);
        else if (op.input->type == GGML_TYPE_F16) to_words(row_at<Half>(op.input, row), depth, words);
        else to_words(row_at<Brain>(op.input, row), depth, words);
    }
}

template <typename Element>
void pack_strip(const ggml_tensor * weights, int64_t column, int64_t start, int64_t n_values, Word * strip) {
    for (int64_t offset = 0; offset < strip_width; offset += lanes) {
        const Element * rows[lanes];
        for (int i = 0; i < lanes; i++) {
            const int64_t row = column + offset + i;
            rows[i] = row < weights->ne[1] ? row_at<Element>(weights, row, 0, 0) + start : nullptr;
        }
        const int64_t panel = offset / panel_width;
        pack_columns(rows, n_values, strip + panel * panel_width * words_for(n_values) + offset % panel_width);
    }
}

__attribute__((noinline)) void multiply_tile(const Word * rows, int64_t stride, const Word * panel, int64_t n_words,
                                             Vec * sums) {
    Tile<tile_vectors> tile;
    tile.accumulate(rows, stride, panel, n_words);
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) sums[row * tile_vectors + v] = tile.sums[row][v];
    }
}

void multiply(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const Block block = blocks(operation)[item];
    const int64_t depth = op.input->ne[0], stride = input_stride(op);
    const int64_t pass_depth = round_up(divide_up(depth, divide_up(words_for(depth), strip_words)), word_vector);
    const auto pack = op.weights->type == GGML_TYPE_F16 ? pack_strip<Half> : pack_strip<Brain>;
    auto * strip = reinterpret_cast<Word *>(scratch.own);

    for (int64_t column = block.column; column < block.end_column; column += strip_width) {
        const int64_t n_columns = least(strip_width, block.end_column - column);
        for (int64_t start = 0; start < depth; start += pass_depth) {
            const int64_t n_values = least(pass_depth, depth - start), n_words = words_for(n_values);
            const Pass pass = {start == 0, start + n_values == depth};
            pack(op.weights, column, start, n_values, strip);

            for (int64_t row = block.row; row < block.end_row; row += tile_rows) {
                const int64_t n_rows = least(tile_rows, block.end_row - row);
                const Word * input = reinterpret_cast<Word *>(scratch.shared) + row * stride + start / word_depth;
                prefetch_output(op, row, n_rows, column, n_columns);
                for (int64_t offset = 0; offset < n_columns; offset += panel_width) {
                    Vec sums[tile_rows * tile_vectors];
                    multiply_tile(input, stride, strip + offset * n_words, n_words, sums);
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
            strip_width * strip_words * sizeof(Word)};
}

}  // namespace float_matmul
}  // namespace
}  // namespace lv
