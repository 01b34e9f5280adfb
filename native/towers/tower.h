// What every tower has: its weights, its backends, and a way to compute a graph on them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ggml-cpp.h"
#include "towers.h"

struct lv_tower {
    struct Input {
        const float * values;
        int64_t row_length, n_rows;
    };
    // Builds the graph that leads from the inputs, and returns its output.
    using Build = std::function<ggml_tensor *(ggml_context *, const std::vector<ggml_tensor *> & inputs)>;

    lv_tower(const lv_weight * weights, int32_t n_weights, lv_tower_placement placement, lv_tower_settings settings);

    bool has(const std::string & name) const;
    ggml_tensor * weight(const std::string & name) const;
    // Whether the tower's own device can compute this node. The CPU computes those that it cannot.
    bool supports(const ggml_tensor * node) const;
    void run(const Build & build, const std::vector<Input> & inputs, float * output, size_t n_floats);

    const lv_tower_settings settings;

  private:
    const size_t max_nodes;
    std::vector<ggml_backend_ptr> backends;  // the tower's own device comes first
    ggml_context_ptr weights;
    ggml_backend_buffer_ptr weight_memory;
    ggml_backend_sched_ptr scheduler;
};
