#include "avx512.h"
#include "bf16_format.h"
#include "vnni_bytes.h"

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx512_bf16_kernels = make_kernels<Bf16Format>("avx512-bf16", DenseMatmul<Int16Format>::schedule);
}
