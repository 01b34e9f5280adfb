// What the two matmuls share: how the output is divided among threads, and what is fused into its store.
#pragma once

#include "register_tile.h"

namespace lv {
namespace {

constexpr int64_t input_rows_per_item = 12;

struct OutputBlock {
    int64_t row, end_row, column, end_column;
};

// Each block packs the weights of its own columns, so rows are split only when there are too few columns for the threads.
struct Partition {
    int64_t n_rows, n_columns, block_rows, block_columns;

    Partition(const Operation & op, int64_t row_step, int64_t column_step, int64_t per_thread)
        : n_rows(ggml_nrows(op.matmul.input)), n_columns(op.matmul.weights->ne[1]) {
        const int64_t wanted = per_thread * op.n_threads, steps = ceil_div(n_columns, column_step);
        block_columns = (steps > wanted ? steps / wanted : 1) * column_step;
        const int64_t row_parts = min(ceil_div(3 * op.n_threads, steps), ceil_div(n_rows, 96));
        block_rows = round_up(ceil_div(n_rows, row_parts), row_step);
    }

    int64_t count() const { return ceil_div(n_rows, block_rows) * ceil_div(n_columns, block_columns); }

    OutputBlock operator[](int64_t item) const {
        const int64_t per_row = ceil_div(n_columns, block_columns);
        const int64_t row = item / per_row * block_rows, column = item % per_row * block_columns;
        return {row, min(row + block_rows, n_rows), column, min(column + block_columns, n_columns)};
    }
};

// A long inner dimension is split into passes, whose partial sums accumulate in the output.
struct Pass {
    bool first = true, last = true;
};

// Stores `n_rows` rows of sums, which are `stride` vectors apart. Not inlined, or it would take the tile's registers.
__attribute__((noinline)) void store_sums(const Matmul & op, Pass pass, const Vec * sums, int stride, int64_t row,
                                          int64_t n_rows, int64_t column) {
    const int64_t width = op.weights->ne[1];
    float * out = static_cast<float *>(op.out->data);
    const float * addend = pass.first ? op.residual : out;
    const Vec linear = broadcast(-log2_e * op.linear), cubic = broadcast(-log2_e * op.cubic);
    const bool activate = pass.last && op.linear;

    for (int v = 0; v < stride && column < width; v++, column += lanes) {
        const int64_t n = width - column;
        const Vec bias = pass.first && op.bias ? load(op.bias + column, n) : Vec{};
        for (int64_t r = 0; r < n_rows; r++) {
            const int64_t at = (row + r) * width + column;
            Vec x = sums[r * stride + v] + bias;
            if (addend) x += load(addend + at, n);
            if (activate) x *= reciprocal(1.0f + exp2(min(broadcast(60), x * madd(x * x, cubic, linear))));
            store(out + at, x, n);
        }
    }
}

// Brings a tile's output into cache while its sums are computed.
LV_INLINE void prefetch_output(const Matmul & op, int64_t row, int64_t n_rows, int64_t column, int64_t n_columns) {
    for (int64_t r = row; r < row + n_rows; r++) {
        for (int64_t c = 0; c < n_columns; c += cache_line / sizeof(float)) {
            const int64_t at = r * op.weights->ne[1] + column + c;
            __builtin_prefetch(static_cast<float *>(op.out->data) + at, 1);
            if (op.residual) __builtin_prefetch(op.residual + at);
        }
    }
}

}  // namespace
}  // namespace lv
