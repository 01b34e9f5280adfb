// Chooses kernels at run time. This file is compiled for the oldest processor that the build supports.

#include <vector>

#include "operations.h"

#if defined(LV_AVX2)
#include <cpuid.h>
#elif defined(LV_NEON_DOTPROD) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(LV_NEON_DOTPROD) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lv {

extern const Kernels avx2_kernels, avx_vnni_kernels, avx512_kernels, avx512_zen5_kernels;
extern const Kernels neon_dotprod_kernels, neon_i8mm_kernels;

// Each version of find_kernels lists the best set first.
#if defined(LV_AVX2)

static std::vector<const Kernels *> find_kernels() {
    // Every processor with AVX2 and FMA has F16C, which Clang cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
    std::vector<const Kernels *> found = {&avx2_kernels};
    // CPUID is read directly, as Clang before 18 cannot ask about AVX-VNNI.
    unsigned eax, ebx, ecx, edx;
    [[maybe_unused]] const bool has_avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
#ifdef LV_AVX_VNNI
    if (has_avx_vnni) found.insert(found.begin(), &avx_vnni_kernels);
#endif
#ifdef LV_AVX512
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) return found;
    found.insert(found.begin(), &avx512_kernels);
    // Any processor with AVX-512 could run this set, but only AMD's have the spare adders. Zen 5 is their first with AVX-VNNI.
    if (__builtin_cpu_is("amd") && has_avx_vnni) found.insert(found.begin(), &avx512_zen5_kernels);
#endif
    return found;
}

#elif defined(LV_NEON_DOTPROD) && (defined(__APPLE__) || defined(__linux__))

#ifdef __APPLE__
static bool has_feature(const char * name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
static bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
// HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
static bool has_dotprod() { return getauxval(AT_HWCAP) & 1 << 20; }
static bool has_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }
#endif

static std::vector<const Kernels *> find_kernels() {
    if (!has_dotprod()) return {};
#ifdef LV_NEON_I8MM
    if (has_i8mm()) return {&neon_i8mm_kernels, &neon_dotprod_kernels};
#endif
    return {&neon_dotprod_kernels};
}

#else

static std::vector<const Kernels *> find_kernels() { return {}; }

#endif

const Kernels * supported_kernels(int index) {
    static const std::vector<const Kernels *> found = find_kernels();
    return size_t(index) < found.size() ? found[index] : nullptr;
}

}  // namespace lv
