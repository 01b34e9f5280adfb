// Finds the operations in a graph that our kernels compute better than the stock ones.
#pragma once

#include "ggml-impl.h"
#include "operations.h"

namespace lv {

struct Match {
    Schedule (*schedule)(const Operation &) = nullptr;  // null leaves the node to the stock backend
    Operation operation = {};
    int n_nodes = 1;  // more if the nodes that follow are fused into it
};

Match match(const Kernels & kernels, const ggml_cgraph & graph, int index);

}  // namespace lv
