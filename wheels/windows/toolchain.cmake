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
  # By itself Zig adds debugging information, keeps the frame pointer, and turns -O3 into -O2.
  set(CMAKE_${language}_FLAGS_INIT "-g0 -fomit-frame-pointer -Xclang -O3")
  set(CMAKE_${language}_ARCHIVE_CREATE "\"$ENV{ZIG}\" ar rcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()

set(ucrt "${CMAKE_BINARY_DIR}/ucrt-functions.lib")
execute_process(COMMAND "$ENV{ZIG}" dlltool -m i386:x86-64 -d "${CMAKE_CURRENT_LIST_DIR}/ucrt.def" -l "${ucrt}"
  COMMAND_ERROR_IS_FATAL ANY)
set(CMAKE_SHARED_LINKER_FLAGS_INIT "\"${ucrt}\"")
set(CMAKE_MODULE_LINKER_FLAGS_INIT "\"${ucrt}\"")

# The notices of what is linked in, for the wheel to carry.
get_filename_component(zig_folder "$ENV{ZIG}" DIRECTORY)
set(LLAMAVISION_TOOLCHAIN_NOTICES "${zig_folder}/LICENSE" "${zig_folder}/lib/libc/mingw/COPYING" "${zig_folder}/lib/libcxx/LICENSE.TXT")
