// Finds the operations in a graph that our kernels compute better than the stock ones.
#pragma once

#include "ggml-impl.h"
#include "operations.h"

namespace lv {

struct Match {
    Kernel schedule = nullptr;  // null leaves the node to the stock backend
    Operation operation = {};
    int n_nodes = 1;  // more if the nodes that follow are fused into it
};

// With `int8`, large matmuls and attention may round both of their operands to 8 bits.
Match match(const Kernels & kernels, bool int8, const ggml_cgraph & graph, int index);

}  // namespace lv
