#include "avx512.h"
#include "vnni_bytes.h"

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx512_kernels = make_kernels<Int16Format, Int16Format>("avx512", DenseMatmul<Int16Format>::schedule);
}
