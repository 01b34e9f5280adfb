// The register tile that matmul and attention share, and the layouts that feed it.
// One operand stays in rows, and its words are broadcast. The other is packed into panels, which hold
// `panel_width` columns side by side for each word of the inner dimension.
#pragma once

namespace lv {
namespace {

constexpr int panel_width = tile_vectors * lanes;

// Rows are padded to whole vectors.
template <typename Format>
constexpr int64_t words_for(int64_t n_values) {
    return ceil_div(n_values, lanes * Format::per_word) * lanes;
}

// The relative error is about 1e-5. The input is clamped at -100, to avoid denormals, which are slow.
LV_INLINE Vec exp2(Vec x) {
    x = max(broadcast(-100), x);
    const Vec exponent = round(x), fraction = x - exponent;
    Vec power = madd(fraction, broadcast(0.00967077f), broadcast(0.05587551f));
    power = madd(fraction, power, broadcast(0.24022212f));
    power = madd(fraction, power, broadcast(0.69312727f));
    return ldexp(madd(fraction, power, broadcast(1)), exponent);
}

// Writes words_for(n) words, padded with zeros.
template <typename Format, typename Element>
LV_INLINE void pack_words(const Element * values, int64_t n, Word * words, float scale) {
    constexpr int word_vector = lanes * Format::per_word;
    auto * out = reinterpret_cast<Ints *>(words);
    Vec parts[Format::per_word];
    int64_t at = 0;
    for (; at + word_vector <= n; at += word_vector) {
        LV_UNROLL for (int i = 0; i < Format::per_word; i++) parts[i] = load(values + at + i * lanes) * scale;
        *out++ = Format::pack(parts);
    }
    if (at == n) return;
    LV_UNROLL for (int i = 0; i < Format::per_word; i++) parts[i] = load(values + at + i * lanes, n - at - i * lanes) * scale;
    *out = Format::pack(parts);
}

// Packs `lanes` rows of `n` values as that many columns of a panel. A null row counts as zeros.
template <typename Format, typename Element>
LV_INLINE void pack_columns(const Element * const (&rows)[lanes], int64_t n, Word * panel, Vec scales = broadcast(1)) {
    constexpr int chunk = 128;
    alignas(cache_line) Word words[lanes][chunk / Format::per_word];
    for (int64_t start = 0; start < n; start += chunk) {
        const int64_t count = min(chunk, n - start);
        for (int row = 0; row < lanes; row++) {
            if (rows[row]) pack_words<Format>(rows[row] + start, count, words[row], scales[row]);
            else std::memset(words[row], 0, sizeof words[row]);
        }
        for (int64_t word = 0; word < words_for<Format>(count); word += 8) {
            Ints columns[8];
            load_transposed([&](int row) -> const void * { return &words[row][word]; }, columns);
            Word * target = panel + (start / Format::per_word + word) * panel_width;
            LV_UNROLL for (int i = 0; i < 8; i++) *reinterpret_cast<Ints *>(target + i * panel_width) = columns[i];
        }
    }
}

template <typename Format, int n_vectors>
struct Tile {
    typename Format::Sum sums[tile_rows][n_vectors] = {};

    LV_INLINE void accumulate(const Word * rows, int64_t row_stride, const Word * panel, int64_t n_words) {
        _Pragma("GCC unroll 2") for (int64_t word = 0; word < n_words; word++) {
            const auto * columns = reinterpret_cast<const Ints *>(panel + word * panel_width);
            LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                const Ints value = broadcast_word(rows[row * row_stride + word]);
                LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row][v] = Format::dot(sums[row][v], value, columns[v]);
            }
        }
    }
};

}  // namespace
}  // namespace lv
