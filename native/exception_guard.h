// Keeps C++ exceptions from reaching cffi, where they would end the process.
#pragma once

#include <exception>

namespace lv {

void record_error(const char * reason) noexcept;

template <typename Result, typename Call>
Result guarded(Result failure, Call call) noexcept {
    try {
        return call();
    } catch (const std::exception & error) {
        record_error(error.what());
    } catch (...) {
        record_error("unknown C++ exception");
    }
    return failure;
}

}  // namespace lv
