#include "avx2.h"
#include "vnni_bytes.h"

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx_vnni_kernels = make_kernels<Int16Format, Int16Format>("avx-vnni", DenseMatmul<Int16Format>::schedule);
}
