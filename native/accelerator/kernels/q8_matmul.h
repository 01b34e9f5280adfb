// Matmul with Q8_0 weights, in bytes. The input is quantised as the stock backend does it, 32 values to a scale.
// Weights are transposed as they arrive from memory, so that each lane sums one output and none needs reducing.
#pragma once

#include "matmul.h"

namespace lv {
namespace {
namespace q8_matmul {

constexpr int group = 32, group_words = group / sizeof(Word);
constexpr int q8_panel_width = q8_tile_vectors * lanes;

struct WeightGroup {  // ggml's block_q8_0
    Half scale;
    int8_t values[group];
};

struct InputGroup {
    Word words[group_words];
    float scale;
    int32_t correction;  // takes out what q8_weight_offset adds
};

struct PanelGroup {
    Ints words[group_words][q8_tile_vectors];
    Half scales[q8_panel_width];
};

int64_t n_groups(const Matmul & op) { return op.input->ne[0] / group; }

// With few rows the wait is for memory, and long blocks keep the prefetching ahead.
Blocks blocks(const Operation & op) {
    return {op, q8_tile_rows, q8_panel_width, ggml_nrows(op.matmul.input) < 32 ? 1 : 24};
}

void quantize(const float * values, InputGroup & out) {
    Vec largest = {}, sum = {};
    for (int at = 0; at < group; at += lanes) largest = larger(larger(largest, load(values + at)), -load(values + at));
    out.scale = largest_of(largest) / 127;
    const float inverse = out.scale > 1e-30f ? 1 / out.scale : 0;
    for (int at = 0; at < group; at += lanes) {
        const Vec whole = rounded(load(values + at) * inverse);
        store_rounded(reinterpret_cast<int8_t *>(out.words) + at, whole);
        sum += whole;
    }
    const float total = sum_of(sum);
    // A value that is not finite must reach the output, where it is noticed.
    if (total != total) out.scale = total;
    out.correction = total != total ? 0 : -q8_weight_offset * int32_t(total);
}

void copy_input(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const int64_t count = n_groups(op), end = least((item + 1) * rows_per_copy, ggml_nrows(op.input));
    for (int64_t row = item * rows_per_copy; row < end; row++) {
        const float * values = row_at<float>(op.input, row);
        auto * groups = reinterpret_cast<InputGroup *>(scratch.shared) + row * count;
        for (int64_t g = 0; g < count; g++) quantize(values + g * group, groups[g]);
    }
}

void pack_panel(const ggml_tensor * weights, int64_t column, int64_t count, PanelGroup * panel) {
    for (int v = 0; v < q8_tile_vectors; v++) {
        // Past the last row, repeat it: those lanes are never stored.
        const WeightGroup * rows[lanes];
        for (int i = 0; i < lanes; i++) {
            rows[i] = row_at<WeightGroup>(weights, least(column + v * lanes + i, weights->ne[1] - 1), 0, 0);
        }
        const char * upcoming = reinterpret_cast<const char *>(rows[0]) + q8_panel_width * weights->nb[1];
        for (int64_t g = 0; g < count; g++, upcoming += lanes * sizeof(WeightGroup)) {
            LV_UNROLL for (size_t at = 0; at < lanes * sizeof(WeightGroup); at += cache_line) __builtin_prefetch(upcoming + at, 0, 2);
            Ints words[group_words];
            load_transposed([&](int i) -> const void * { return rows[i][g].values; }, words);
            LV_UNROLL for (int w = 0; w < group_words; w++) panel[g].words[w][v] = offset_weights(words[w]);
            LV_UNROLL for (int i = 0; i < lanes; i++) panel[g].scales[v * lanes + i] = rows[i][g].scale;
        }
    }
}

template <int n_rows>
__attribute__((noinline)) void multiply_tile(const InputGroup * input, const PanelGroup * panel, int64_t count, Vec * out) {
    Vec sums[n_rows][q8_tile_vectors] = {};
    for (int64_t g = 0; g < count; g++) {
        Ints dots[n_rows][q8_tile_vectors];
        LV_UNROLL for (int row = 0; row < n_rows; row++) {
            const Word start = q8_weight_offset ? input[row * count + g].correction : 0;
            LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) dots[row][v] = all_words(start);
        }
        LV_UNROLL for (int w = 0; w < group_words; w++) {
            LV_UNROLL for (int row = 0; row < n_rows; row++) {
                const Ints value = all_words(input[row * count + g].words[w]);
                LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) dots[row][v] = dot_bytes(dots[row][v], panel[g].words[w][v], value);
            }
        }
        LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) {
            const Vec scales = load(panel[g].scales + v * lanes);
            LV_UNROLL for (int row = 0; row < n_rows; row++) {
                sums[row][v] = multiply_add(to_floats(dots[row][v]), scales * input[row * count + g].scale, sums[row][v]);
            }
        }
    }
    LV_UNROLL for (int row = 0; row < n_rows; row++) {
        LV_UNROLL for (int v = 0; v < q8_tile_vectors; v++) out[row * q8_tile_vectors + v] = sums[row][v];
    }
}

void multiply(const Operation & operation, Scratch scratch, int64_t item) {
    const Matmul & op = operation.matmul;
    const Block block = blocks(operation)[item];
    const int64_t count = n_groups(op);
    auto * panel = reinterpret_cast<PanelGroup *>(scratch.own);

    for (int64_t column = block.column; column < block.end_column; column += q8_panel_width) {
        pack_panel(op.weights, column, count, panel);
        for (int64_t row = block.row; row < block.end_row; row += q8_tile_rows) {
            const int64_t n_rows = least(q8_tile_rows, block.end_row - row);
            const InputGroup * input = reinterpret_cast<InputGroup *>(scratch.shared) + row * count;
            Vec sums[q8_tile_rows * q8_tile_vectors];
            prefetch_output(op, row, n_rows, column, q8_panel_width);
            with_constant<q8_tile_rows>(n_rows, [&](auto rows) { multiply_tile<rows.value>(input, panel, count, sums); });
            store_sums(op, {}, sums, q8_tile_vectors, row, n_rows, column);
        }
    }
}

Schedule schedule(const Operation & operation) {
    const int64_t n_rows = ggml_nrows(operation.matmul.input), count = n_groups(operation.matmul);
    return {{{copy_input, divide_up(n_rows, rows_per_copy)}, {multiply, blocks(operation).count()}},
            n_rows * count * sizeof(InputGroup),
            count * sizeof(PanelGroup)};
}

}  // namespace q8_matmul
}  // namespace
}  // namespace lv
