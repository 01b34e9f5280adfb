#include "avx512.h"
#include "vnni_bytes.h"
#include "winograd_format.h"

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx512_kernels = make_kernels<Int16Format, Int16Format>("avx512", DenseMatmul<Int16Format>::schedule);
extern constexpr Kernels avx512_zen5_kernels = make_kernels<WinogradFormat, WinogradFormat>("avx512-zen5", DenseMatmul<WinogradFormat>::schedule);
}
