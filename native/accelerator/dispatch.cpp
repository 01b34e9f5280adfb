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

// CPUID is read directly, as __builtin_cpu_supports finds nothing in the Windows wheel, and Clang before 18 cannot ask
// it about AVX-VNNI.
struct Cpuid {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    explicit Cpuid(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the system saves when it switches between threads.
static unsigned saved_registers() {
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static std::vector<const Kernels *> find_kernels() {
    constexpr unsigned avx_registers = 0x06, avx_vnni = 1 << 4;
    const Cpuid extended(7);
    if (!has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_FMA | bit_F16C) || !has_all(extended.ebx, bit_AVX2) ||
        !has_all(saved_registers(), avx_registers)) return {};
    std::vector<const Kernels *> found = {&avx2_kernels};
    [[maybe_unused]] const bool has_avx_vnni = has_all(Cpuid(7, 1).eax, avx_vnni);
#ifdef LV_AVX_VNNI
    if (has_avx_vnni) found.insert(found.begin(), &avx_vnni_kernels);
#endif
#ifdef LV_AVX512
    constexpr unsigned avx512_registers = 0xe0;
    if (!has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
        !has_all(extended.ecx, bit_AVX512VNNI) || !has_all(saved_registers(), avx512_registers)) return found;
    found.insert(found.begin(), &avx512_kernels);
    // Any processor with AVX-512 could run this set, but only AMD's have the spare adders. Zen 5 is their first with AVX-VNNI.
    if (Cpuid(0).ebx == signature_AMD_ebx && has_avx_vnni) found.insert(found.begin(), &avx512_zen5_kernels);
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
