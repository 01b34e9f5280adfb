#include "avx512.h"
#include "../kernels/number_formats.h"

namespace lv {
using MatmulFormat = Int16Format;
using AttentionFormat = F32Format;
}

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx512_kernels = make_kernels("avx512");
}
