// The interface between the planner and a set of kernels. To add a processor, fill in a Kernels: see README.md.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml.h"

namespace lv {

// Each kind of GELU, and SiLU, is x * sigmoid(linear * x + cubic * x^3 + quintic * x^5). Zeros mean no activation.
struct Activation {
    float linear = 0;
    float cubic = 0;
    float quintic = 0;
};

constexpr Activation silu = {1};

struct Range {
    float low, high;
};

// Let x be the product of input and weights, plus bias, and clamped to `range` if there is one.
// Then out is x, activation(x), x + residual or x * activation(gate).
struct Matmul {
    const ggml_tensor * weights;
    const ggml_tensor * input;
    const ggml_tensor * out;
    const ggml_tensor * experts = nullptr;  // for a mixture: which matrix of `weights` each row of `out` takes
    const float * bias = nullptr;
    const float * residual = nullptr;
    const float * gate = nullptr;
    Activation activation = {};
    const Range * range = nullptr;
};

// out = normalised(input) * scale + shift, along each row.
struct Norm {
    const ggml_tensor * input;
    const ggml_tensor * out;
    float epsilon;
    bool subtract_mean;  // true for layer norm, false for RMS norm
    const float * scale = nullptr;
    const float * shift = nullptr;
    float factor = 1;  // multiplies normalised(input)
};

// The other operations are described by their ggml nodes.
struct Operation {
    const ggml_tensor * node;
    const ggml_tensor * last;  // the last node that is fused in, which gets the result
    Matmul matmul;
    Norm norm;
    int n_threads;
};

struct Scratch {
    char * shared;  // for all threads, and kept from one stage to the next
    char * mask;    // for all threads, and kept from one attention to the next
    char * local;   // for this thread alone
};

// A stage's work items are divided among the threads, with a barrier before the next stage.
struct Stage {
    void (*run)(const Operation &, Scratch, int64_t item) = nullptr;
    int64_t n_items = 0;
    // Set if only an earlier stage finds out the number of items. `n_items` is then an upper bound.
    int64_t (*count_items)(const Operation &, Scratch) = nullptr;
};

struct Schedule {
    Stage stages[4];
    size_t shared_bytes = 0;
    size_t thread_bytes = 0;
    size_t mask_bytes = 0;
    // Set if the first `n_preparing_stages` only prepare this tensor. They are skipped if an earlier operation's result
    // is still in scratch. That result is in mask scratch if the schedule has any, and otherwise in shared scratch.
    const ggml_tensor * prepared = nullptr;
    size_t n_preparing_stages = 1;
};

// The delta net's kernel takes states whose width is a multiple of this.
constexpr int64_t delta_net_step = 16;

using Kernel = Schedule (*)(const Operation &);

struct Kernels {
    const char * name;
    Kernel float_matmul;  // F16 or BF16 weights; null if the stock kernel is as fast
    Kernel int8_matmul;   // F16, BF16 or Q8_0 weights, with both operands rounded to int8
    Kernel block_matmul;  // quantised weights, which may be a mixture of experts
    Kernel expert_sum;    // the weighted sum of each token's experts
    Kernel attention;
    Kernel int8_attention;
    Kernel convolution_input;  // joins a short convolution's state to its transposed input
    Kernel convolution;
    Kernel delta_net;
    Kernel norm;
    Kernel cast;  // F32 to F16
    int64_t min_q5_q6_rows;  // with fewer input rows, Q5_K and Q6_K are left to the stock kernels
    int64_t min_converted_rows;  // the same for the IQ types of under four bits
};

// The sets that this processor can run, best first, then null.
const Kernels * supported_kernels(int index);

}  // namespace lv
