#include "avx2.h"
#include "../kernels/words.h"

namespace lv {
using MatmulWords = Int16Words;
using AttentionWords = F32Words;
}

#include "../kernels/all.h"

namespace lv {
extern constexpr Kernels avx2_kernels = make_kernels("avx2");
}
