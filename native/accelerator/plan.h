// Rewrites a graph so that our kernels run as ggml custom operations, on the stock backend's threads.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "ggml-impl.h"
#include "operations.h"

namespace lv {

struct AbortCallback {
    bool (*callback)(void *);
    void * data;

    bool requested() const { return callback(data); }
};

class Plan {
  public:
    Plan(const Kernels & kernels, bool int8, int n_threads, AbortCallback abort)
        : kernels(kernels), int8(int8), n_threads(n_threads), abort(abort) {}

    // The result lasts until the next call. The graph itself is left as it was.
    ggml_cgraph rewrite(const ggml_cgraph & graph);
    uint64_t n_operations() const { return n_computed; }

  private:
    struct Step {
        Plan * plan;
        Operation operation;
        Stage stage;
        ggml_tensor node;
        alignas(64) std::atomic<int64_t> next_item;
    };

    struct alignas(64) CacheLine {
        char bytes[64];
    };

    void add(const Operation & operation, const Stage & stage);
    static void run(ggml_tensor *, int thread, int n_threads, void * step);

    const Kernels & kernels;
    const bool int8;
    const int n_threads;
    const AbortCallback abort;
    std::atomic<uint64_t> n_computed = 0;

    std::deque<Step> steps;  // kept from graph to graph; the first n_steps are in use
    size_t n_steps = 0;
    std::vector<ggml_tensor *> nodes;
    std::unique_ptr<CacheLine[]> scratch;
    size_t scratch_lines = 0, shared_lines = 0, mask_lines = 0, thread_lines = 0;
};

}  // namespace lv
