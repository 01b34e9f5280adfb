#include "neon.h"
#include "formats.h"

namespace lv {
using Int8Format = SdotFormat;
}

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels neon_dotprod_kernels = make_kernels<F32Format, UnsignedRows<Int8Format>>("neon-dotprod", nullptr);
}
