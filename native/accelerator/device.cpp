// The accelerator as ggml sees it. Its backend is the stock CPU backend with one change: each graph is
// rewritten first. So it takes whole graphs, needs no copies, and has no threads of its own.

#include <cstring>
#include <new>

#include "accelerator.h"
#include "cpu_backend.h"
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "plan.h"

namespace {

struct Accelerator : ggml_backend_device {
    ggml_threadpool * pool;
    int n_threads;
    lv::AbortCallback abort;
    lv::Plan plan;
};

// This backend still reports the CPU as its device, as llama.cpp compares that with the device of each layer.
struct Backend : ggml_backend {
    ggml_backend_t stock;
    Accelerator & accelerator;
};

ggml_status compute(ggml_backend_t base, ggml_cgraph * graph) try {
    auto & backend = *static_cast<Backend *>(base);
    ggml_cgraph rewritten = backend.accelerator.plan.rewrite(*graph);
    const ggml_status status = backend.stock->iface.graph_compute(backend.stock, &rewritten);
    return backend.accelerator.abort.requested() ? GGML_STATUS_ABORTED : status;
} catch (const std::bad_alloc &) {
    return GGML_STATUS_ALLOC_FAILED;
}

void free_backend(ggml_backend_t base) {
    auto * backend = static_cast<Backend *>(base);
    ggml_backend_free(backend->stock);
    delete backend;
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char *) {
    auto & accelerator = *static_cast<Accelerator *>(device);
    ggml_backend_t stock = lv::new_cpu_backend(accelerator.pool, accelerator.n_threads, accelerator.abort.callback, accelerator.abort.data);
    if (!stock) return nullptr;

    auto * backend = new Backend{*stock, stock, accelerator};
    backend->iface.get_name = [](ggml_backend_t) { return "llamavision"; };
    backend->iface.graph_compute = compute;
    backend->iface.free = free_backend;
    return backend;
}

}  // namespace

const char * lv_kernel_name(int index) {
    const lv::Kernels * kernels = lv::supported_kernels(index);
    return kernels ? kernels->name : nullptr;
}

ggml_backend_dev_t lv_accelerator_new(const char * name, bool int8, ggml_threadpool * pool, int n_threads,
                                      bool (*should_abort)(void *), void * abort_data) {
    for (int index = 0; const lv::Kernels * kernels = lv::supported_kernels(index); index++) {
        if (std::strcmp(kernels->name, name) != 0) continue;
        const lv::AbortCallback abort = {should_abort, abort_data};
        auto * accelerator = new (std::nothrow) Accelerator{*lv::cpu_device(), pool, n_threads, abort, {*kernels, int8, n_threads, abort}};
        if (accelerator) accelerator->iface.init_backend = new_backend;
        return accelerator;
    }
    return nullptr;
}

void lv_accelerator_free(ggml_backend_dev_t accelerator) { delete static_cast<Accelerator *>(accelerator); }

uint64_t lv_accelerator_operations(ggml_backend_dev_t accelerator) {
    return static_cast<Accelerator *>(accelerator)->plan.n_operations();
}
