// The loop of an index's search. It is limited by the speed of memory, where numpy's is several times slower.

#include "bridge.h"

void lv_dot_rows(const int16_t * rows, size_t n_rows, size_t width, const int16_t * vector, int32_t * products) {
    for (size_t row = 0; row < n_rows; row++, rows += width) {
        uint32_t sum = 0;  // unsigned, so that a damaged row may overflow it
        for (size_t i = 0; i < width; i++) sum += uint32_t(rows[i] * vector[i]);
        products[row] = int32_t(sum);
    }
}
