// The interface between the planner and a set of kernels. To add a processor, fill in a Kernels: see README.md.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml.h"

namespace lv {

// out = activation(input x weights + bias) + residual, with at most one of the activation and the residual.
struct Matmul {
    const ggml_tensor * weights;
    const ggml_tensor * input;
    const ggml_tensor * out;
    const float * bias = nullptr;
    const float * residual = nullptr;
    // GELU, quick GELU and SiLU are all x * sigmoid(linear * x + cubic * x^3).
    float linear = 0;
    float cubic = 0;
};

// out = normalised(input) * scale + shift, along each row.
struct Norm {
    const ggml_tensor * input;
    const ggml_tensor * out;
    float epsilon;
    bool subtract_mean;  // true for layer norm, false for RMS norm
    const float * scale = nullptr;
    const float * shift = nullptr;
};

// Attention and casts are described by their own ggml node.
struct Operation {
    const ggml_tensor * node;
    Matmul matmul;
    Norm norm;
    int n_threads;
};

struct Scratch {
    char * shared;  // for all threads, and kept from one stage to the next
    char * local;   // for this thread alone
};

// A stage's work items are divided among the threads, with a barrier before the next stage.
struct Stage {
    void (*run)(const Operation &, Scratch, int64_t item) = nullptr;
    int64_t n_items = 0;
};

// A matmul's first stage only packs its input into shared scratch, so a matmul on the same input can skip it.
struct Schedule {
    Stage stages[2];
    size_t shared_bytes = 0;
    size_t thread_bytes = 0;
};

struct Kernels {
    const char * name;
    Schedule (*float_matmul)(const Operation &);  // F16 or BF16 weights
    Schedule (*q8_matmul)(const Operation &);     // Q8_0 weights
    Schedule (*attention)(const Operation &);
    Schedule (*norm)(const Operation &);
    Schedule (*cast)(const Operation &);  // F32 to F16
};

// The sets that this processor can run, best first, then null.
const Kernels * supported_kernels(int index);

}  // namespace lv
