// Starts ggml's stock CPU backend. It is loaded at run time, so its setters are looked up by name.
#pragma once

#include "ggml-backend.h"

namespace lv {

inline ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

template <typename... Arguments>
void call_cpu_setter(const char * name, Arguments... arguments) {
    void * setter = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu_device()), name);
    reinterpret_cast<void (*)(Arguments...)>(setter)(arguments...);
}

// The backend computes on `pool`, and ends early once `should_abort(abort_data)` is true. Returns null on failure.
inline ggml_backend_t new_cpu_backend(ggml_threadpool * pool, int n_threads, bool (*should_abort)(void *), void * abort_data) {
    ggml_backend_t backend = ggml_backend_dev_init(cpu_device(), nullptr);
    if (!backend) return nullptr;
    call_cpu_setter("ggml_backend_set_n_threads", backend, n_threads);
    call_cpu_setter("ggml_backend_cpu_set_threadpool", backend, pool);
    call_cpu_setter("ggml_backend_set_abort_callback", backend, should_abort, abort_data);
    return backend;
}

}  // namespace lv
