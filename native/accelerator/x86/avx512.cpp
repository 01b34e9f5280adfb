#include "avx512.h"
#include "../kernels/words.h"

namespace lv {
using MatmulWords = Int16Words;
using AttentionWords = F32Words;
}

#include "../kernels/all.h"

namespace lv {
extern constexpr Kernels avx512_kernels = make_kernels("avx512");
}
