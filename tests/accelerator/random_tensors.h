// The tensors of one random test case.
#pragma once

#include <cmath>
#include <cstdlib>
#include <random>
#include <vector>

#include "ggml-backend.h"

// What is done to a tensor's uniform noise.
enum Quirk { plain, outliers, extreme_rows, not_finite };

// Every tensor gets an allocation of its own exact size, so that the sanitizer sees any overrun.
// An exact case has the same values as the other case of its seed, all in F32.
struct Case {
    std::mt19937 random;
    const bool exact;
    const Quirk quirk;
    ggml_context * ctx = ggml_init({1 << 20, nullptr, true});
    std::vector<ggml_backend_buffer_t> buffers;
    std::vector<ggml_tensor *> earlier;  // computed in this order, before the output
    int n_expected = 0;

    Case(int seed, bool exact, Quirk quirk) : random(seed), exact(exact), quirk(quirk) {}
    ~Case() {
        for (auto buffer : buffers) {
            std::free(ggml_backend_buffer_get_base(buffer));
            ggml_backend_buffer_free(buffer);
        }
        ggml_free(ctx);
    }

    int between(int low, int high) { return low + random() % (high - low + 1); }
    bool chance(int in) { return random() % in == 0; }

    ggml_tensor * counted(ggml_tensor * node, int n_nodes = 1) {
        n_expected += n_nodes;
        return node;
    }

    ggml_tensor * allocate(ggml_tensor * tensor) {
        void * data = nullptr;
        if (posix_memalign(&data, 32, ggml_nbytes(tensor))) std::abort();
        buffers.push_back(ggml_backend_cpu_buffer_from_ptr(data, ggml_nbytes(tensor)));
        if (!tensor->op) ggml_backend_buffer_set_usage(buffers.back(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_backend_tensor_alloc(buffers.back(), tensor, data);
        return tensor;
    }

    struct Noise {
        float spread = 1;
        bool gaps = false;       // the rows may lie apart, and the middle dimensions be swapped in memory
        float outlier = 1;       // with that quirk, a few channels are this much larger, and offset
        float extreme = 1;       // with that quirk, a few rows are this much larger or smaller
        float not_finite = 0;    // with that quirk, one value is this
    };

    ggml_tensor * noise(ggml_type type, std::vector<int64_t> ne, Noise noise) {
        ne.resize(4, 1);
        const bool swapped = noise.gaps && ne[2] > 1 && chance(2);
        const int64_t width = ne[0] + (noise.gaps ? between(0, 3) * ggml_blck_size(type) : 0), n_rows = ne[1] * ne[2] * ne[3];
        const std::vector<float> values = draw(width, ne[0], n_rows, noise);

        ggml_tensor * whole = allocate(ggml_new_tensor_4d(ctx, exact ? GGML_TYPE_F32 : type, width, ne[1 + swapped], ne[2 - swapped], ne[3]));
        const std::vector<float> importance(width, 1);
        if (whole->type == type) {
            ggml_quantize_chunk(type, values.data(), whole->data, 0, n_rows, width, importance.data());
        } else {
            std::vector<char> rounded(n_rows * ggml_row_size(type, width));
            ggml_quantize_chunk(type, values.data(), rounded.data(), 0, n_rows, width, importance.data());
            ggml_get_type_traits(type)->to_float(rounded.data(), static_cast<float *>(whole->data), values.size());
        }
        if (!noise.gaps) return whole;
        ggml_tensor * view = ggml_view_4d(ctx, whole, ne[0], whole->ne[1], whole->ne[2], ne[3], whole->nb[1], whole->nb[2], whole->nb[3], 0);
        return swapped ? ggml_permute(ctx, view, 0, 2, 1, 3) : view;
    }

  private:
    std::vector<float> draw(int64_t width, int64_t n_used, int64_t n_rows, Noise noise) {
        std::vector<float> values(width * n_rows);
        std::uniform_real_distribution<float> uniform(-noise.spread, noise.spread);
        for (float & value : values) value = uniform(random);
        for (int64_t column = 0; quirk == outliers && noise.outlier > 1 && column < width; column++) {
            if (!chance(30)) continue;
            const float offset = uniform(random);
            for (size_t at = column; at < values.size(); at += width) values[at] = (values[at] / 2 + offset) * noise.outlier;
        }
        for (int64_t row = 0; quirk == extreme_rows && row < n_rows; row++) {
            const float factor = !chance(8) ? 1 : chance(2) ? noise.extreme : 1 / noise.extreme;
            for (int64_t column = 0; column < width; column++) values[row * width + column] *= factor;
        }
        if (quirk == not_finite && noise.not_finite != 0) {
            const int64_t row = between(0, n_rows - 1);
            values[row * width + between(0, n_used - 1)] = noise.not_finite;
        }
        return values;
    }
};
