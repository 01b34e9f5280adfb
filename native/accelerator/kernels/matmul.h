// What the two matmuls share: how the output is divided among threads, and what is fused into its store.
#pragma once

#include "tile.h"

namespace lv {
namespace {

constexpr int64_t rows_per_copy = 12;

struct Block {
    int64_t row, end_row, column, end_column;
};

// Each block packs the weights of its own columns, so rows are divided only when columns run short.
struct Blocks {
    int64_t n_rows, n_columns, block_rows, block_columns;

    Blocks(const Operation & op, int64_t row_step, int64_t column_step, int64_t per_thread)
        : n_rows(ggml_nrows(op.matmul.input)), n_columns(op.matmul.weights->ne[1]) {
        const int64_t wanted = per_thread * op.n_threads, steps = divide_up(n_columns, column_step);
        block_columns = (steps > wanted ? steps / wanted : 1) * column_step;
        const int64_t row_parts = least(divide_up(3 * op.n_threads, steps), divide_up(n_rows, 96));
        block_rows = round_up(divide_up(n_rows, row_parts), row_step);
    }

    int64_t count() const { return divide_up(n_rows, block_rows) * divide_up(n_columns, block_columns); }

    Block operator[](int64_t item) const {
        const int64_t across = divide_up(n_columns, block_columns);
        const int64_t row = item / across * block_rows, column = item % across * block_columns;
        return {row, least(row + block_rows, n_rows), column, least(column + block_columns, n_columns)};
    }
};

// A long depth is summed in several passes, which meet in the output.
struct Pass {
    bool first = true, last = true;
};

// Stores `n_rows` rows of sums, which are `stride` vectors apart. Not inlined, to leave the tile its registers.
__attribute__((noinline)) void store_sums(const Matmul & op, Pass pass, const Vec * sums, int stride, int64_t row,
                                          int64_t n_rows, int64_t column) {
    const int64_t width = op.weights->ne[1];
    float * out = static_cast<float *>(op.out->data);
    const float * earlier = pass.first ? op.residual : out;
    const Vec linear = all(-log2_e * op.linear), cubic = all(-log2_e * op.cubic);
    const bool activate = pass.last && op.linear;

    for (int v = 0; v < stride && column < width; v++, column += lanes) {
        const int64_t n = width - column;
        const Vec bias = pass.first && op.bias ? load(op.bias + column, n) : Vec{};
        for (int64_t r = 0; r < n_rows; r++) {
            const int64_t at = (row + r) * width + column;
            Vec x = sums[r * stride + v] + bias;
            if (earlier) x += load(earlier + at, n);
            if (activate) x *= reciprocal(1.0f + two_to(smaller(all(60), x * multiply_add(x * x, cubic, linear))));
            store(out + at, x, n);
        }
    }
}

// So that a tile's output has arrived by the time its sums are ready.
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
