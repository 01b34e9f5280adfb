// Turns rows of numbers into a register tile's operands.
#pragma once

namespace lv {
namespace {

constexpr int panel_width = tile_vectors * lanes;

// Rows are padded with zeros to this many values, which is a whole number of vectors in every format.
constexpr int64_t padded_size(int64_t n_values) { return round_up(n_values, 4 * lanes); }

template <typename Format>
constexpr int64_t padded_words(int64_t n_values) { return padded_size(n_values) / Format::per_word; }

// The number of words in a panel that is `width` columns wide.
template <typename Format>
constexpr int64_t panel_size(int64_t n_words, int64_t width = panel_width) {
    return (n_words + Format::extra_words(n_words)) * width;
}

// Reads `n` values as F32, and pads them.
template <typename Element>
LV_INLINE void widen_row(const Element * row, int64_t n, float * values) {
    int64_t at = 0;
    for (; at + lanes <= n; at += lanes) store(values + at, load(row + at));
    for (; at < padded_size(n); at += lanes) store(values + at, load(row + at, n - at));
}

// Packs `n` values and their padding, and returns the scale that they were divided by.
template <typename Format, Operand operand>
LV_INLINE float pack_row(const float * values, int64_t n, Word * words) {
    const float scale = Format::template scale<operand>(values, padded_size(n)), inverse = 1 / scale;
    for (int64_t word = 0; word < padded_words<Format>(n); word += lanes) {
        Vec parts[Format::per_word];
        LV_UNROLL for (int i = 0; i < Format::per_word; i++) parts[i] = load(values + word * Format::per_word + i * lanes) * inverse;
        *reinterpret_cast<Ints *>(words + word) = Format::template pack<operand>(parts);
    }
    return scale;
}

// Fills a panel. `pack_column(index, words)` writes one column as consecutive words, which are then transposed.
// `rows` is a buffer with room for `lanes` such columns.
template <typename Format, typename PackColumn>
LV_INLINE void pack_panel(Panel panel, Word * rows, int64_t row_stride, PackColumn pack_column) {
    for (int v = 0; v < tile_vectors; v++) {
        for (int i = 0; i < lanes; i++) pack_column(v * lanes + i, rows + i * row_stride);
        for (int64_t word = 0; word < panel.n_words; word += 4) {
            Ints columns[4];
            load_transposed([&](int i) { return rows + i * row_stride + word; }, columns);
            LV_UNROLL for (int i = 0; i < 4; i++) panel.at<Ints>(word + i, v) = columns[i];
        }
    }
    Format::finish_panel(panel);
}

// Rounds a stride up to an odd number of cache lines, so that rows do not compete for the same cache sets.
constexpr int64_t spread_stride(int64_t n_words) { return (ceil_div(n_words, 16) | 1) * 16; }

}  // namespace
}  // namespace lv
