#include "avx2.h"
#include "../kernels/f32_words.h"
#include "../kernels/all.h"

namespace lv {
extern constexpr Kernels avx2_kernels = make_kernels("avx2");
}
