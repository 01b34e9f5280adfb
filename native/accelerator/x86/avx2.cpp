#include "avx2.h"
#include "avx2_bytes.h"

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx2_kernels = make_kernels<Int16Format, Int16Format>("avx2", DenseMatmul<Int16Format>::schedule);
}
