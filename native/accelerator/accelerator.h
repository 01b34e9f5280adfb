// A ggml device that runs the stock CPU backend, with our own kernels in place of its slowest operations.
// cffi reads this file too, so it keeps to plain C.
#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// The kernel sets that this processor can run, best first, then NULL.
const char * lv_kernel_name(int index);

// Returns a device that uses the named kernel set, or NULL if this processor cannot run that set. The device is not
// registered with ggml, so a model uses it only when given it. Its backends compute on `pool`, one at a time, and
// end early once `should_abort(abort_data)` is true.
// With `int8`, large matmuls and attention are computed in 8 bits.
ggml_backend_dev_t lv_accelerator_new(const char * kernels, bool int8, struct ggml_threadpool * pool, int n_threads,
                                      bool (*should_abort)(void *), void * abort_data);
void lv_accelerator_free(ggml_backend_dev_t accelerator);
// How many of ggml's operations our kernels have computed.
uint64_t lv_accelerator_operations(ggml_backend_dev_t accelerator);

#ifdef __cplusplus
}  // extern "C"
#endif
