#include "neon.h"
#include "i8mm_format.h"

namespace lv {
using Int8Format = I8mmFormat;
}

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels neon_i8mm_kernels = make_kernels<F32Format, UnsignedRows<Int8Format>>("neon-i8mm", nullptr);
}
