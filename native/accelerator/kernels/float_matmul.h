// Matmul with F16 or BF16 weights. Each thread packs a strip of them into its own cache, just before use:
// that costs a few percent, and keeps no second copy of the model.
#pragma once

#include "matmul.h"

namespace lv {
namespace {
namespace float_matmul {

using Format = MatmulFormat;

// A strip is at most 192 KiB, to stay in the level 2 cache.
constexpr int64_t strip_width = 64, strip_words = 768;

struct Strip {
    float scales[strip_width];
    Word words[strip_width * strip_words];
};

// A row's scale is stored after its words. The stride is an odd number of cache lines, to avoid cache set conflicts.
int64_t input_stride(const Matmul & op) { return (ceil_div(words_for<Format>(op.input->ne[0]) + 1, 16) | 1) * 16; }
int64_t padded_rows(const Matmul & op) { return round_up(ggml_nrows(op.input), tile_rows); }
Partition partition(const Operation & op) { return {op, tile_rows, strip_width, 24}; }

template <typename F = Format, typename Element>
LV_INLINE float scale_of(const Element * values, int64_t n) {
    if constexpr (F::scaled) return F::scale(values, n);
    return 1;
}

template <typename Element>
void pack_row(const ggml_tensor * input, int64_t row, Word * words, int64_t stride) {
    const Element * values = row_at<Element>(input, row);
    const float scale = scale_of(values, input->ne[0]);
    pack_words<Format>(values, input->ne[0], words, 1 / scale);
    std::memcpy(words + stride - 1, &scale, sizeof scale);
}

void pack_input(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const int64_t stride = input_stride(op), n_rows = ggml_nrows(op.input);
    const ggml_type type = op.input->type;
    const auto pack = type == GGML_TYPE_F32 ? pack_row<float> : type == GGML_TYPE_F16 ? pack_row<f16> : pack_row<bf16>;
    for (int64_t row = item * input_rows_per_item; row < min((item + 1) * input_rows_per_item, padded_rows(op)); row++) {
        Word * words = reinterpret_cast<Word *>(scratch.shared) + row * stride;
        if (row < n_rows) pack(op.input, row, words, stride);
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
            strip.scales[offset + i] = rows[i] ? scale_of(rows[i], n_values) : 1;
        }
        Word * panel = strip.words + (offset - offset % panel_width) * words_for<Format>(n_values);
        pack_columns<Format>(rows, n_values, panel + offset % panel_width, 1.0f / load(strip.scales + offset));
    }
}

__attribute__((noinline)) void multiply_tile(const Word * rows, int64_t stride, const Word * panel, int64_t n_words,
                                             Format::Sum * sums) {
    Tile<Format, tile_vectors> tile;
    tile.accumulate(rows, stride, panel, n_words);
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) sums[row * tile_vectors + v] = tile.sums[row][v];
    }
}

// Turns integer sums back into floats, in place.
LV_INLINE void dequantize(Vec * sums, const Word * row_scales, int64_t stride, const float * column_scales) {
    for (int row = 0; row < tile_rows; row++) {
        for (int v = 0; v < tile_vectors; v++, sums++) {
            *sums = to_f32(Ints(*sums)) * load(column_scales + v * lanes) * Vec(broadcast_word(row_scales[row * stride]));
        }
    }
}

void multiply(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const OutputBlock block = partition(operation)[item];
    const int64_t depth = op.input->ne[0], stride = input_stride(op);
    const int64_t n_passes = ceil_div(words_for<Format>(depth), strip_words);
    const int64_t pass_depth = round_up(ceil_div(depth, n_passes), lanes * Format::per_word);
    const auto pack = op.weights->type == GGML_TYPE_F16 ? pack_strip<f16> : pack_strip<bf16>;
    Strip & strip = *reinterpret_cast<Strip *>(scratch.local);

    for (int64_t column = block.column; column < block.end_column; column += strip_width) {
        const int64_t n_columns = min(strip_width, block.end_column - column);
        for (int64_t start = 0; start < depth; start += pass_depth) {
            const int64_t n_values = min(pass_depth, depth - start), n_words = words_for<Format>(n_values);
            const Pass pass = {start == 0, start + n_values == depth};
            pack(op.weights, column, start, n_values, strip);

            for (int64_t row = block.row; row < block.end_row; row += tile_rows) {
                const int64_t n_rows = min(tile_rows, block.end_row - row);
                const Word * input = reinterpret_cast<Word *>(scratch.shared) + row * stride;
                prefetch_output(op, row, n_rows, column, n_columns);
                for (int64_t offset = 0; offset < n_columns; offset += panel_width) {
                    Vec sums[tile_rows * tile_vectors];
                    multiply_tile(input + start / Format::per_word, stride, strip.words + offset * n_words, n_words,
                                  reinterpret_cast<Format::Sum *>(sums));
                    if (Format::scaled) dequantize(sums, input + stride - 1, stride, strip.scales + offset);
                    store_sums(op, pass, sums, tile_vectors, row, n_rows, column + offset);
                }
            }
        }
    }
}

Schedule schedule(const Operation & operation) {
    const int64_t n_rows = padded_rows(operation.matmul);
    return {{{pack_input, ceil_div(n_rows, input_rows_per_item)}, {multiply, partition(operation).count()}},
            n_rows * input_stride(operation.matmul) * sizeof(Word),
            sizeof(Strip)};
}

}  // namespace float_matmul
}  // namespace
}  // namespace lv
