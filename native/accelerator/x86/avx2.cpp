#include "avx2.h"
#include "../kernels/number_formats.h"

namespace lv {
using MatmulFormat = Int16Format;
using AttentionFormat = F32Format;
}

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels avx2_kernels = make_kernels("avx2");
}
