// Small matrices in F32: their product on the register tile, and their transpose.
#pragma once

#include "packing.h"

namespace lv {
namespace {

struct Matrix {
    float * values;
    int64_t stride;

    LV_INLINE float * operator[](int64_t row) const { return values + row * stride; }
    LV_INLINE Matrix from(int64_t row, int64_t column) const { return {values + row * stride + column, stride}; }
};

// The rows of one plane of a tensor.
LV_INLINE Matrix matrix_at(const ggml_tensor * tensor, int64_t plane) {
    return {row_at<float>(tensor, 0, plane, 0), int64_t(tensor->nb[1] / sizeof(float))};
}

// Multiplies `n_rows` rows by a panel, which has `depth` rows of `panel_width` values.
template <int n_rows>
LV_NOINLINE void multiply_f32(Matrix rows, const float * panel, int64_t depth, Matrix out) {
    Vec sums[n_rows][tile_vectors] = {};
    for (int64_t at = 0; at < depth; at++, panel += panel_width) {
        LV_UNROLL for (int row = 0; row < n_rows; row++) {
            const Vec value = broadcast(rows[row][at]);
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) sums[row][v] = madd(value, load(panel + v * lanes), sums[row][v]);
        }
    }
    LV_UNROLL for (int row = 0; row < n_rows; row++) {
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) store(out[row] + v * lanes, sums[row][v]);
    }
}

// `from` has `n_rows` rows and `n_columns` columns.
void transpose(Matrix from, int64_t n_rows, int64_t n_columns, Matrix to) {
    int64_t first = 0;
    for (; n_columns >= 4 && first + lanes <= n_rows; first += lanes) {
        for (int64_t next = 0; next < n_columns; next += 4) {
            const int64_t column = min(next, n_columns - 4);  // the last four may overlap the ones before
            Ints columns[4];
            load_transposed([&](int i) LV_LAMBDA { return from[first + i] + column; }, columns);
            LV_UNROLL for (int i = 0; i < 4; i++) store(to[column + i] + first, Vec(columns[i]));
        }
    }
    for (int64_t row = first; row < n_rows; row++) {
        for (int64_t column = 0; column < n_columns; column++) to[column][row] = from[row][column];
    }
}

}  // namespace
}  // namespace lv
