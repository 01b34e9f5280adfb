# The CPU accelerator. Only the sets in x86/ and arm/ are compiled for newer processors; dispatch.cpp chooses among them.

add_library(accelerator STATIC device.cpp dispatch.cpp match.cpp plan.cpp)
target_include_directories(accelerator PUBLIC . "${core_dir}/ggml/include" PRIVATE "${core_dir}/ggml/src")
target_compile_features(accelerator PUBLIC cxx_std_17)
set_target_properties(accelerator PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

include(CheckCXXCompilerFlag)

# Adds a set of kernels with these flags, and defines LV_<NAME>. It is left out if the compiler lacks those flags.
function(add_kernels folder name)
  string(TOUPPER "LV_${name}" macro)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" ${macro}_COMPILES)
  if(${macro}_COMPILES)
    target_sources(accelerator PRIVATE ${folder}/${name}.cpp)
    set_source_files_properties(${folder}/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN};-fno-strict-aliasing;-fno-math-errno;-ffp-contract=fast")
    set_property(SOURCE dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${macro})
  endif()
endfunction()

# The kernels use GCC's and Clang's vector operators. On Windows, GCC misaligns their values on the stack.
if(WIN32 AND (MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  return()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(x86 avx2 ${avx2})
  add_kernels(x86 avx_vnni ${avx2} -mavxvnni)
  add_kernels(x86 avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(arm neon_dotprod -march=armv8.2-a+dotprod)
  add_kernels(arm neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
