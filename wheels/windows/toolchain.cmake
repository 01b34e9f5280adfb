# Compiles for Windows on x86-64, with the Clang, MinGW headers and C++ library that the `ziglang` package holds.
#
# MSVC cannot compile our kernels, and MinGW's GCC misaligns AVX values on the stack. Each library gets its own copy
# of the C++ library, so the wheel needs only the C library that comes with Windows.

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)

set(CMAKE_C_COMPILER "$ENV{ZIG}" cc)
set(CMAKE_CXX_COMPILER "$ENV{ZIG}" c++)
set(CMAKE_C_COMPILER_TARGET x86_64-windows-gnu)
set(CMAKE_CXX_COMPILER_TARGET x86_64-windows-gnu)
foreach(language C CXX)
  set(CMAKE_${language}_FLAGS_INIT "-g0")
  set(CMAKE_${language}_ARCHIVE_CREATE "\"$ENV{ZIG}\" ar rcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()
