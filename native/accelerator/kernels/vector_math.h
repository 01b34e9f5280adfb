// Functions of vectors that are the same for every vector layer.
#pragma once

namespace lv {
namespace {

template <int distance = lanes / 2, typename Combine>
LV_INLINE float reduce(Vec v, Combine combine) {
    if constexpr (distance == 0) return v[0];
    else return reduce<distance / 2>(combine(v, swap_lanes<distance>(v)), combine);
}

LV_INLINE float hsum(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
LV_INLINE float hmax(Vec v) { return reduce(v, [](Vec a, Vec b) { return max(a, b); }); }
LV_INLINE Vec abs(Vec v) { return Vec(Ints(v) & INT32_MAX); }

// The largest magnitude of `n` values, or NaN if any of them is not finite. `n` must be a multiple of `lanes`.
LV_INLINE float abs_max(const float * values, int64_t n) {
    // As integers, infinity and NaN are above every finite magnitude.
    auto larger = [](Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
    auto magnitudes = [&](int64_t at) { return abs(load(values + at)); };
    Vec largest = {};
    int64_t at = 0;
    for (; at + 4 * lanes <= n; at += 4 * lanes) {
        const Vec first = larger(magnitudes(at), magnitudes(at + lanes)), second = larger(magnitudes(at + 2 * lanes), magnitudes(at + 3 * lanes));
        largest = larger(largest, larger(first, second));
    }
    for (; at < n; at += lanes) largest = larger(largest, magnitudes(at));
    const float result = reduce(largest, larger);
    return result + (result - result);
}

// This is added to a quantisation scale, so that its reciprocal is finite even for a row of zeros.
constexpr float min_scale = 1e-37f;

// factor * 2^x, with a relative error of about 1e-5. x is clamped at -100, to avoid denormals, which are slow.
LV_INLINE Vec exp2(Vec x, float factor = 1) {
    x = max(broadcast(-100), x);
    const Vec exponent = round(x), fraction = x - exponent;
    Vec power = madd(fraction, broadcast(factor * 0.00967077f), broadcast(factor * 0.05587551f));
    power = madd(fraction, power, broadcast(factor * 0.24022212f));
    power = madd(fraction, power, broadcast(factor * 0.69312727f));
    return ldexp(madd(fraction, power, broadcast(factor)), exponent);
}

LV_INLINE Vec activate(Vec x, Activation activation) {
    // The sigmoid is flat beyond 7, where a negative quintic term would bend it back.
    const Vec square = min(broadcast(49), x * x);
    const Vec curve = madd(square, broadcast(-log2_e * activation.quintic), broadcast(-log2_e * activation.cubic));
    const Vec slope = madd(square, curve, broadcast(-log2_e * activation.linear));
    return x * reciprocal(1.0f + exp2(min(broadcast(60), x * slope)));
}

}  // namespace
}  // namespace lv
