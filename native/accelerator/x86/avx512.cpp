#include "avx512.h"
#include "../kernels/f32_words.h"
#include "../kernels/all.h"

namespace lv {
extern constexpr Kernels avx512_kernels = make_kernels("avx512");
}
