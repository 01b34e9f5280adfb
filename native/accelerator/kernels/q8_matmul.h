// Matmul with Q8_0 weights, in int8. The input is quantised as the stock backend does it, 32 values to a scale.
// Weights are transposed as they are loaded, so each lane accumulates one output and no horizontal sum is needed.
#pragma once

#include "matmul.h"

namespace lv {
namespace {
namespace q8_matmul {

constexpr int block_size = 32, block_words = block_size / sizeof(Word);
constexpr int q8_panel_width = q8_tile_vectors * lanes;

struct WeightBlock {  // ggml's block_q8_0
    f16 scale;
    int8_t values[block_size];
};

struct InputBlock {
    Word words[block_words];
    float scale;
    int32_t correction;  // cancels q8_weight_offset in the dot product
};

struct PanelBlock {
    Ints words[block_words][q8_tile_vectors];
    f16 scales[q8_panel_width];
};

int64_t n_blocks(const Matmul & op) { return op.input->ne[0] / block_size; }

// With few rows the kernel is memory-bound, and wider output blocks prefetch better.
Partition partition(const Operation & op) {
    return {op, q8_tile_rows, q8_panel_width, ggml_nrows(op.matmul.input) < 32 ? 1 : 24};
}

void quantize(const float * values, InputBlock & out) {
    Vec abs_max = {}, sum = {};
    for (int at = 0; at < block_size; at += lanes) abs_max = max(max(abs_max, load(values + at)), -load(values + at));
    out.scale = hmax(abs_max) / 127;
    const float inverse = out.scale > 1e-30f ? 1 / out.scale : 0;
    for (int at = 0; at < block_size; at += lanes) {
        const Vec quants = round(load(values + at) * inverse);
        store_i8(reinterpret_cast<int8_t *>(out.words) + at, quants);
        sum += quants;
    }
    const float total = hsum(sum);
    // A value that is not finite must reach the output, where it is noticed.
    if (total != total) out.scale = total;
    out.correction = total != total ? 0 : -q8_weight_offset * int32_t(total);
}

void pack_input(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const int64_t count = n_blocks(op), end = min((item + 1) * input_rows_per_item, ggml_nrows(op.input));
    for (int64_t row = item * input_rows_per_item; row < end; row++) {
        const float * values = row_at<float>(op.input, row);
        auto * q8_blocks = reinterpret_cast<InputBlock *>(scratch.shared) + row * count;
        for (int64_t b = 0; b < count; b++) quantize(values + b * block_size, q8_blocks[b]);
    }
}

void pack_panel(const ggml_tensor * weights, int64_t column, int64_t count, PanelBlock * panel) {
    for (int v = 0; v < q8_tile_vectors; v++) {
        // Past the last row, repeat it: those lanes are never stored.
        const WeightBlock * rows[lanes];
        for (int i = 0; i < lanes; i++) {
            rows[i] = row_at<WeightBlock>(weights, min(column + v * lanes + i, weights->ne[1] - 1), 0, 0);
        }
        const char * upcoming = reinterpret_cast<const char *>(rows[0]) + q8_panel_width * weights->nb[1];
        for (int64_t b = 0; b < count; b++, upcoming += lanes * sizeof(WeightBlock)) {
            LV_UNROLL for (size_t at = 0; at < lanes * sizeof(WeightBlock); at += cache_line) __builtin_prefetch(upcoming + at, 0, 2);
            Ints words[block_words];
            load_transposed([&](int i) -> const void * { return rows[i][b].values; }, words);
            LV_UNROLL for (int w = 0; w < block_words; w++) panel[b].words[w][v] = offset_weights(words[w]);
            LV_UNROLL for (int i = 0; i < lanes; i++) panel[b].scales[v * lanes + i] = rows[i][b].scale;
        }
    }
}

template <int n_rows>
__attribute__((noinline)) void multiply_tile(const InputBlock * input, const PanelBlock * panel, int64_t count, Vec * out) {
    Vec sums[n_rows][q8_tile_vectors] = {};
    for (int64_t b = 0; b < count; b++) {
        Ints dots[n_rows][q8_tile_vectors];
        LV_UNROLL for (int row = 0; row < n_rows; row++) {
            const Word start = q8_weight_offset ? input[row * count + b].correction : 0;
            LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) dots[row][v] = broadcast_word(start);
        }
        LV_UNROLL for (int w = 0; w < block_words; w++) {
            LV_UNROLL for (int row = 0; row < n_rows; row++) {
                const Ints value = broadcast_word(input[row * count + b].words[w]);
                LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) dots[row][v] = dot_i8(dots[row][v], panel[b].words[w][v], value);
            }
        }
        LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) {
            const Vec scales = load(panel[b].scales + v * lanes);
            LV_UNROLL for (int row = 0; row < n_rows; row++) {
                sums[row][v] = madd(to_f32(dots[row][v]), scales * input[row * count + b].scale, sums[row][v]);
            }
        }
    }
    LV_UNROLL for (int row = 0; row < n_rows; row++) {
        LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) out[row * q8_tile_vectors + v] = sums[row][v];
    }
}

void multiply(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const OutputBlock block = partition(operation)[item];
    const int64_t count = n_blocks(op);
    auto * panel = reinterpret_cast<PanelBlock *>(scratch.local);

    for (int64_t column = block.column; column < block.end_column; column += q8_panel_width) {
        pack_panel(op.weights, column, count, panel);
        for (int64_t row = block.row; row < block.end_row; row += q8_tile_rows) {
            const int64_t n_rows = min(q8_tile_rows, block.end_row - row);
            const InputBlock * input = reinterpret_cast<InputBlock *>(scratch.shared) + row * count;
            Vec sums[q8_tile_rows * q8_tile_vectors];
            prefetch_output(op, row, n_rows, column, q8_panel_width);
            with_constant<q8_tile_rows>(n_rows, [&](auto rows) { multiply_tile<rows.value>(input, panel, count, sums); });
            store_sums(op, {}, sums, q8_tile_vectors, row, n_rows, column);
        }
    }
}

Schedule schedule(const Operation & operation) {
    const int64_t n_rows = ggml_nrows(operation.matmul.input), count = n_blocks(operation.matmul);
    return {{{pack_input, ceil_div(n_rows, input_rows_per_item)}, {multiply, partition(operation).count()}},
            n_rows * count * sizeof(InputBlock),
            count * sizeof(PanelBlock)};
}

}  // namespace q8_matmul
}  // namespace
}  // namespace lv
