#include "avx512.h"
#include "bf16_format.h"
#include "../kernels/number_formats.h"

namespace lv {
using MatmulFormat = Int16Format;
using AttentionFormat = Bf16Format;
}

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx512_bf16_kernels = make_kernels("avx512-bf16");
}
