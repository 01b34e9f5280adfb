// What every kernel uses. The kernels are written once, against the vector layer included before them.
// They are in an unnamed namespace, and avoid the standard library's templates. Otherwise the linker would keep
// one copy of each function for all instruction sets, and it might be one that the processor cannot run.
#pragma once

#include <cmath>
#include <cstring>

#include "../operations.h"

#define LV_INLINE inline __attribute__((always_inline))
#define LV_NOINLINE __attribute__((noinline))
#define LV_LAMBDA __attribute__((always_inline))
#define LV_UNROLL _Pragma("GCC unroll 16")

// Assembly for a product. Unless it is volatile, GCC puts off the products of a long unrolled block, and spills their
// operands. If it is, Clang takes it to change memory, and loads every operand again.
#ifdef __clang__
#define LV_PRODUCT_ASM __asm__
#else
#define LV_PRODUCT_ASM __asm__ volatile
#endif

namespace lv {
namespace {

// One 32-bit lane of a dot-product operand: one F32 value, two 16-bit values or four 8-bit values.
using Word = int32_t;
struct f16 { uint16_t bits; };
struct bf16 { uint16_t bits; };

constexpr float log2_e = 1.44269504f;
constexpr int64_t cache_line = 64;

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t n, int64_t by) { return (n + by - 1) / by; }
constexpr int64_t round_up(int64_t n, int64_t to) { return ceil_div(n, to) * to; }

template <typename Element>
LV_INLINE Element * row_at(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    char * data = static_cast<char *>(tensor->data);
    return reinterpret_cast<Element *>(data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

// `row` is a flat index over the three outer dimensions.
template <typename Element>
LV_INLINE Element * row_at(const ggml_tensor * tensor, int64_t row) {
    const int64_t plane = row / tensor->ne[1];
    return row_at<Element>(tensor, row % tensor->ne[1], plane % tensor->ne[2], plane / tensor->ne[2]);
}

template <typename Element>
LV_INLINE void prefetch(const Element * first, int64_t n) {
    for (int64_t at = 0; at < n; at += cache_line / sizeof(Element)) __builtin_prefetch(first + at);
}

// These two serve the vector layers that have no masked loads and stores. They touch at most `n` elements.
template <typename Vector, typename Element>
LV_INLINE Vector load_padded(const Element * p, int64_t n) {
    constexpr int64_t count = sizeof(Vector) / sizeof(Element);
    Vector v;
    if (__builtin_expect(n >= count, 1)) {
        std::memcpy(&v, p, sizeof v);
        return v;
    }
    Element padded[count] = {};
    if (n > 0) std::memcpy(padded, p, n * sizeof(Element));
    std::memcpy(&v, padded, sizeof v);
    return v;
}

template <typename Vector, typename Element>
LV_INLINE void store_part(Element * p, Vector v, int64_t n) {
    if (__builtin_expect(n >= int64_t(sizeof v / sizeof(Element)), 1)) {
        std::memcpy(p, &v, sizeof v);
    } else if (n > 0) {
        const Vector spilled = v;
        std::memcpy(p, &spilled, n * sizeof(Element));
    }
}

// A register tile's first operand. It stays in rows, and each of its words is multiplied by a whole vector.
struct Rows {
    const Word * words;
    int64_t stride;
};

// A register tile's second operand. For each word of the inner dimension, a panel holds all its columns side by side.
struct Panel {
    Word * words;
    int64_t stride, n_words;

    template <typename Vector>
    LV_INLINE Vector & at(int64_t word, int vector) const { return reinterpret_cast<Vector *>(words + word * stride)[vector]; }
};

enum class Operand { rows, panel };

template <int n> struct Count { static constexpr int value = n; };

// Calls `body` with `count`, from 1 to `limit`, as a compile-time constant, so that its loops can be unrolled.
template <int limit, typename Body>
LV_INLINE void with_constant(int64_t count, Body body) {
    if constexpr (limit > 1) {
        if (count < limit) return with_constant<limit - 1>(count, body);
    }
    body(Count<limit>());
}

// A bump allocator over a scratch buffer. With no buffer, it only measures the size needed.
struct Arena {
    char * base = nullptr;
    size_t size = 0;

    template <typename Element>
    LV_INLINE Element * allocate(int64_t count) {
        const size_t start = size;
        size += round_up(count * sizeof(Element), cache_line);
        return base ? reinterpret_cast<Element *>(base + start) : nullptr;
    }
};

}  // namespace
}  // namespace lv
