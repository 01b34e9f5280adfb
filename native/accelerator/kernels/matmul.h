// What the two matmuls share: how the output is divided among threads, and what is fused into its store.
#pragma once

namespace lv {
namespace {

constexpr int64_t input_rows_per_item = 12;

// A row of the input, and the row of the output that it gives.
struct Route {
    int32_t input, output;
};

struct OutputBlock {
    int64_t row, end_row, column, end_column;
    // In a mixture, a block has one expert, and `row` and `end_row` are indices into `routes`.
    int64_t expert = 0;
    const Route * routes = nullptr;

    int64_t input_row(int64_t index) const { return routes ? routes[index].input : index; }
    int64_t output_row(int64_t index) const { return routes ? routes[index].output : index; }

    // Calls `body(offset, output_row, n_rows)` for each run of adjacent output rows, among `n_rows` from `first` on.
    template <typename Body>
    LV_INLINE void for_each_run(int64_t first, int64_t n_rows, Body body) const {
        const int64_t step = routes ? 1 : n_rows;
        for (int64_t offset = 0; offset < n_rows; offset += step) body(offset, output_row(first + offset), step);
    }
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

template <int n_vectors>
LV_INLINE void store_columns(const Matmul & op, Pass pass, const Vec * sums, int64_t row, int64_t n_rows, int64_t column, int64_t n) {
    const int64_t width = op.weights->ne[1];
    float * out = static_cast<float *>(op.out->data);
    const float *addend = pass.first ? op.residual : out, *gate = pass.last ? op.gate : nullptr;
    const Activation activation = pass.last ? op.activation : Activation{};
    const Range * range = pass.last ? op.range : nullptr;
    auto load_part = [&](const float * values, int v) LV_LAMBDA { return load(values + v * lanes, n - v * lanes); };

    Vec bias[n_vectors] = {};
    if (pass.first && op.bias) LV_UNROLL for (int v = 0; v < n_vectors; v++) bias[v] = load_part(op.bias + column, v);
    for (int64_t at = row * width + column; n_rows--; at += width, sums += n_vectors) {
        Vec x[n_vectors];
        LV_UNROLL for (int v = 0; v < n_vectors; v++) x[v] = sums[v] + bias[v];
        if (addend) LV_UNROLL for (int v = 0; v < n_vectors; v++) x[v] += load_part(addend + at, v);
        if (range) LV_UNROLL for (int v = 0; v < n_vectors; v++) x[v] = max(broadcast(range->low), min(broadcast(range->high), x[v]));
        if (gate) LV_UNROLL for (int v = 0; v < n_vectors; v++) x[v] *= activate(load_part(gate + at, v), activation);
        else if (activation.linear) LV_UNROLL for (int v = 0; v < n_vectors; v++) x[v] = activate(x[v], activation);
        LV_UNROLL for (int v = 0; v < n_vectors; v++) store(out + at + v * lanes, x[v], n - v * lanes);
    }
}

// Stores a tile's sums, and applies the fused operations. If inlined, it would compete for the tile's registers.
template <int n_vectors>
LV_NOINLINE void store_sums(const Matmul & op, Pass pass, const Vec * sums, int64_t row, int64_t n_rows, int64_t column) {
    const int64_t n_left = op.weights->ne[1] - column;
    if (n_left >= n_vectors * lanes) store_columns<n_vectors>(op, pass, sums, row, n_rows, column, n_vectors * lanes);
    else store_columns<n_vectors>(op, pass, sums, row, n_rows, column, n_left);
}

// Brings a tile's output into cache while its sums are computed.
LV_INLINE void prefetch_output(const Matmul & op, int64_t row, int64_t n_rows, int64_t column, int64_t n_columns) {
    const int64_t width = op.weights->ne[1];
    const float *out = static_cast<float *>(op.out->data), *other = op.gate ? op.gate : op.residual;
    for (int64_t at = row * width + column; n_rows--; at += width) {
        prefetch(out + at, n_columns);
        if (other) prefetch(other + at, n_columns);
    }
}

}  // namespace
}  // namespace lv
