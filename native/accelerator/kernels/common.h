// What every kernel uses. The kernels are written once, against the vector layer included before them.
// All of it is in an unnamed namespace and avoids the standard library's templates: the linker would keep
// one copy of each, and that copy might use instructions that the processor lacks.
#pragma once

#include <cmath>
#include <cstring>

#include "../operations.h"

#define LV_INLINE inline __attribute__((always_inline))
#define LV_UNROLL _Pragma("GCC unroll 16")

namespace lv {
namespace {

// Four bytes of one operand, as the multiplier takes them: a float, two 16-bit values or four bytes.
using Word = int32_t;
struct Half { uint16_t bits; };
struct Brain { uint16_t bits; };

constexpr float log2_e = 1.44269504f;
constexpr int64_t cache_line = 64;

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
constexpr int64_t round_up(int64_t n, int64_t to) { return divide_up(n, to) * to; }

template <typename Element>
LV_INLINE Element * row_at(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    char * data = static_cast<char *>(tensor->data);
    return reinterpret_cast<Element *>(data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

// Counts rows through all the outer dimensions.
template <typename Element>
LV_INLINE Element * row_at(const ggml_tensor * tensor, int64_t row) {
    const int64_t plane = row / tensor->ne[1];
    return row_at<Element>(tensor, row % tensor->ne[1], plane % tensor->ne[2], plane / tensor->ne[2]);
}

template <int n> struct Count { static constexpr int value = n; };

// Calls `body` with a count from 1 to `most` as a constant, so that its loops unroll into registers.
template <int most, typename Body>
LV_INLINE void with_constant(int64_t count, Body body) {
    if constexpr (most > 1) {
        if (count < most) return with_constant<most - 1>(count, body);
    }
    body(Count<most>());
}

// Hands out consecutive parts of a scratch buffer; with no buffer, it only adds up their size.
struct Carver {
    char * base = nullptr;
    size_t size = 0;

    template <typename Element>
    Element * take(int64_t count) {
        const size_t start = size;
        size += round_up(count * sizeof(Element), cache_line);
        return base ? reinterpret_cast<Element *>(base + start) : nullptr;
    }
};

}  // namespace
}  // namespace lv
