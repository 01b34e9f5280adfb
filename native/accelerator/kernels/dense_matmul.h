// Matmul with one scale for each row of either operand, in 16-bit integers or in int8. Each thread packs a strip of
// the weights into its own cache, just before use: that costs a few percent, and keeps no second copy of the model.
#pragma once

#include "matmul.h"
#include "smoothing.h"

namespace lv {
namespace {

template <typename Format>
struct DenseMatmul {
    // A strip is about 192 KiB, to stay in the level 2 cache. Short rows make a wider one, so the input is read less often.
    static constexpr int64_t min_strip_width = 64, max_strip_width = 256, strip_words = 768, strip_depth = strip_words * Format::per_word;

    // The factors that restore a packed row: its scale, and its component along the mean row.
    struct RowFactors {
        float scale, component;
    };

    // Some formats add a word to each column, so `words` has room for one more in each column of the widest strip.
    struct Strip {
        float scales[max_strip_width], components[max_strip_width];
        float values[strip_depth];
        Word rows[lanes * spread_stride(strip_words)];
        Word words[panel_size<Format>(strip_words, min_strip_width) + max_strip_width];

        Panel panel(int64_t column, int64_t n_words) { return {words + panel_size<Format>(n_words, column), panel_width, n_words}; }
    };

    struct PackedInput {
        smoothing::Channels channels;
        int64_t n_rows, stride;
        Word * words;
        RowFactors * factors;

        PackedInput(const Matmul & op, Arena & shared)
            : channels(op.input->ne[0], shared), n_rows(round_up(ggml_nrows(op.input), tile_rows)),
              stride(spread_stride(padded_words<Format>(op.input->ne[0]))), words(shared.allocate<Word>(n_rows * stride)),
              factors(shared.allocate<RowFactors>(n_rows)) {}
    };

    static Partition partition(const Operation & op) { return {op, tile_rows, min_strip_width, 6}; }

    static void pack_input(const Operation & operation, Scratch scratch, int64_t item) {
        const Matmul & op = operation.matmul;
        Arena shared = {scratch.shared};
        const PackedInput input(op, shared);
        const int64_t depth = op.input->ne[0], last = ggml_nrows(op.input) - 1;
        auto * buffer = reinterpret_cast<float *>(scratch.local);
        // Rows past the end repeat the last one, and are never stored.
        for (int64_t row = item * input_rows_per_item; row < min((item + 1) * input_rows_per_item, input.n_rows); row++) {
            const float * values = row_as_f32(op.input, min(row, last), buffer);
            if (Format::rotated) {
                const float * upcoming = row_at<float>(op.input, min(row + 1, last));
                input.factors[row].component = smoothing::transform_input(input.channels, values, depth, upcoming, buffer);
                values = buffer;
            }
            input.factors[row].scale = pack_row<Format, Operand::rows>(values, depth, input.words + row * input.stride);
        }
    }

    static void pack_strip(const ggml_tensor * weights, const smoothing::Channels & channels, int64_t column, int64_t n_columns,
                           int64_t first, int64_t n, Strip & strip) {
        const size_t first_byte = ggml_row_size(weights->type, first);
        for (int64_t offset = 0; offset < n_columns; offset += panel_width) {
            auto pack_column = [&](int64_t index, Word * words) {
                read_row(weights, min(column + offset + index, weights->ne[1] - 1), first, n, strip.values);
                const char * upcoming = row_at<char>(weights, column + offset + index + 2, 0, 0) + first_byte;
                if (Format::rotated) strip.components[offset + index] = smoothing::transform_weights(channels, first, strip.values, n, upcoming);
                else prefetch(upcoming, n * sizeof(f16));
                strip.scales[offset + index] = pack_row<Format, Operand::panel>(strip.values, n, words);
            };
            const int64_t n_words = padded_words<Format>(n);
            pack_panel<Format>(strip.panel(offset, n_words), strip.rows, spread_stride(n_words), pack_column);
        }
    }

    static LV_NOINLINE void multiply_tile(Rows rows, const RowFactors * factors, Strip & strip, int64_t offset, int64_t n_words, Vec * out) {
        TileSums<typename Format::Sum, tile_vectors> sums = {};
        Format::multiply(rows, strip.panel(offset, n_words), sums);
        LV_UNROLL for (int row = 0; row < tile_rows; row++) {
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) {
                const int64_t column = offset + v * lanes;
                const Vec x = to_f32(sums[row][v]) * load(strip.scales + column) * factors[row].scale;
                *out++ = Format::rotated ? madd(load(strip.components + column), broadcast(factors[row].component), x) : x;
            }
        }
    }

    static void multiply(const Operation & operation, Scratch scratch, int64_t item) {
        const Matmul & op = operation.matmul;
        const OutputBlock block = partition(operation)[item];
        Arena shared = {scratch.shared};
        const PackedInput input(op, shared);
        const int64_t depth = op.input->ne[0], pass_depth = round_up(ceil_div(depth, ceil_div(depth, strip_depth)), rotation_size);
        const int64_t strip_width = min(max_strip_width, strip_words / padded_words<Format>(min(depth, pass_depth)) * min_strip_width);
        Strip & strip = *reinterpret_cast<Strip *>(scratch.local);

        for (int64_t column = block.column; column < block.end_column; column += strip_width) {
            const int64_t n_columns = min(strip_width, block.end_column - column);
            for (int64_t first = 0; first < depth; first += pass_depth) {
                const int64_t n = min(pass_depth, depth - first);
                const Pass pass = {first == 0, first + n == depth};
                pack_strip(op.weights, input.channels, column, n_columns, first, n, strip);

                for (int64_t row = block.row; row < block.end_row; row += tile_rows) {
                    const int64_t n_rows = min(tile_rows, block.end_row - row);
                    const Rows rows = {input.words + row * input.stride + first / Format::per_word, input.stride};
                    for (int64_t offset = 0; offset < n_columns; offset += panel_width) {
                        Vec sums[tile_rows * tile_vectors];
                        prefetch_output(op, row, n_rows, column + offset, panel_width);
                        multiply_tile(rows, input.factors + row, strip, offset, padded_words<Format>(n), sums);
                        store_sums<tile_vectors>(op, pass, sums, row, n_rows, column + offset);
                    }
                }
            }
        }
    }

    static Schedule schedule(const Operation & operation) {
        const Matmul & op = operation.matmul;
        const int64_t depth = op.input->ne[0];
        Arena shared;
        const PackedInput input(op, shared);
        const Stage packing = {pack_input, ceil_div(input.n_rows, input_rows_per_item)};
        const Stage multiplying = {multiply, partition(operation).count()};
        const size_t thread_bytes = max(max(sizeof(Strip), sizeof(smoothing::Sample)), padded_size(depth) * sizeof(float));
        if (!Format::rotated) return {{packing, multiplying}, shared.size, thread_bytes, 0, op.input};
        const Stage measuring = {smoothing::measure, ceil_div(depth, smoothing::channels_per_item)};
        // Later matmuls of the same input reuse the factors chosen for these weights. That costs little accuracy.
        return {{measuring, {smoothing::balance, 1}, packing, multiplying}, shared.size, thread_bytes, 0, op.input, 3};
    }
};

}  // namespace
}  // namespace lv
