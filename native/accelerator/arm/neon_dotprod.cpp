#include "neon.h"
#include "formats.h"

namespace lv {
using Int8Format = SdotFormat;
using Int8ValueFormat = UnsignedRows<Int8Format>;
}

#include "../kernels/kernel_set.h"

namespace lv {
extern constexpr Kernels neon_dotprod_kernels = make_kernels<F32Format>("neon-dotprod", nullptr);
}
