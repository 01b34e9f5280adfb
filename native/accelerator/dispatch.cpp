// Chooses kernels at run time. This file is compiled for the oldest processor that the build supports.

#include <vector>

#include "operations.h"

namespace lv {

extern const Kernels avx2_kernels, avx512_kernels, avx512_bf16_kernels;

static std::vector<const Kernels *> find_kernels() {
    std::vector<const Kernels *> found;
#ifdef LV_X86_KERNELS
    // Every processor with AVX2 and FMA has F16C, which Clang cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found = {&avx2_kernels};
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
        found.insert(found.begin(), &avx512_kernels);
        // For attention, AMD's BF16 dot product does twice the work of an FMA. Intel's gains nothing.
        const bool prefer_bf16 = __builtin_cpu_is("amd");
        if (__builtin_cpu_supports("avx512bf16")) found.insert(found.begin() + !prefer_bf16, &avx512_bf16_kernels);
    }
#endif
    return found;
}

const Kernels * supported_kernels(int index) {
    static const std::vector<const Kernels *> found = find_kernels();
    return size_t(index) < found.size() ? found[index] : nullptr;
}

}  // namespace lv
