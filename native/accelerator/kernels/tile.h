// The register tile that matmul and attention share, and the layouts that feed it.
// One operand stays in rows, and its words are broadcast. The other is packed into panels: for each word
// of the depth, `panel_width` columns side by side.
#pragma once

namespace lv {
namespace {

constexpr int panel_width = tile_vectors * lanes;

// Rows are padded to whole vectors.
template <typename Words>
constexpr int64_t words_for(int64_t n_values) {
    return divide_up(n_values, lanes * Words::depth) * lanes;
}

// To about one part in 100,000. It stays clear of infinity, and of the slow denormal numbers.
LV_INLINE Vec two_to(Vec x) {
    x = larger(all(-100), x);
    const Vec whole = rounded(x), part = x - whole;
    Vec power = multiply_add(part, all(0.00967077f), all(0.05587551f));
    power = multiply_add(part, power, all(0.24022212f));
    power = multiply_add(part, power, all(0.69312727f));
    return times_two_to(multiply_add(part, power, all(1)), whole);
}

// Writes words_for(n) words, padded with zeros.
template <typename Words, typename Element>
LV_INLINE void to_words(const Element * values, int64_t n, Word * words, float scale) {
    constexpr int word_vector = lanes * Words::depth;
    auto * out = reinterpret_cast<Ints *>(words);
    Vec parts[Words::depth];
    int64_t at = 0;
    for (; at + word_vector <= n; at += word_vector) {
        LV_UNROLL for (int i = 0; i < Words::depth; i++) parts[i] = load(values + at + i * lanes) * scale;
        *out++ = Words::along(parts);
    }
    if (at == n) return;
    LV_UNROLL for (int i = 0; i < Words::depth; i++) parts[i] = load(values + at + i * lanes, n - at - i * lanes) * scale;
    *out = Words::along(parts);
}

// Packs `lanes` rows of `n` values as that many columns of a panel. A null row counts as zeros.
template <typename Words, typename Element>
LV_INLINE void pack_columns(const Element * const (&rows)[lanes], int64_t n, Word * panel, Vec scales = all(1)) {
    constexpr int piece = 128;
    alignas(cache_line) Word words[lanes][piece / Words::depth];
    for (int64_t start = 0; start < n; start += piece) {
        const int64_t count = least(piece, n - start);
        for (int row = 0; row < lanes; row++) {
            if (rows[row]) to_words<Words>(rows[row] + start, count, words[row], scales[row]);
            else std::memset(words[row], 0, sizeof words[row]);
        }
        for (int64_t word = 0; word < words_for<Words>(count); word += 8) {
            Ints columns[8];
            load_transposed([&](int row) -> const void * { return &words[row][word]; }, columns);
            Word * target = panel + (start / Words::depth + word) * panel_width;
            LV_UNROLL for (int i = 0; i < 8; i++) *reinterpret_cast<Ints *>(target + i * panel_width) = columns[i];
        }
    }
}

template <typename Words, int n_vectors>
struct Tile {
    typename Words::Sum sums[tile_rows][n_vectors] = {};

    LV_INLINE void accumulate(const Word * rows, int64_t row_stride, const Word * panel, int64_t n_words) {
        _Pragma("GCC unroll 2") for (int64_t word = 0; word < n_words; word++) {
            const auto * columns = reinterpret_cast<const Ints *>(panel + word * panel_width);
            LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                const Ints value = all_words(rows[row * row_stride + word]);
                LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row][v] = Words::dot(sums[row][v], value, columns[v]);
            }
        }
    }
};

}  // namespace
}  // namespace lv
