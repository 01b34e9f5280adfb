#include "avx512.h"
#include "bf16_words.h"
#include "../kernels/words.h"

namespace lv {
using MatmulWords = Int16Words;
using AttentionWords = Bf16Words;
}

#include "../kernels/all.h"

namespace lv {
extern constexpr Kernels avx512_bf16_kernels = make_kernels("avx512-bf16");
}
