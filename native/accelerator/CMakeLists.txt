# The CPU accelerator. Only the files in x86/ are compiled for newer processors; dispatch.cpp chooses among them.

add_library(accelerator STATIC device.cpp dispatch.cpp match.cpp plan.cpp)
target_include_directories(accelerator PUBLIC . "${core_dir}/ggml/include" PRIVATE "${core_dir}/ggml/src")
target_compile_features(accelerator PUBLIC cxx_std_17)
set_target_properties(accelerator PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# The kernels use GCC's and Clang's vector operators.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64" AND NOT WIN32)
  set(avx2 -mavx2 -mfma -mf16c -fno-strict-aliasing -fno-math-errno)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  foreach(kernels avx2 avx512 avx512_bf16)
    target_sources(accelerator PRIVATE x86/${kernels}.cpp)
    set_source_files_properties(x86/${kernels}.cpp PROPERTIES COMPILE_OPTIONS "${${kernels}}")
  endforeach()
  target_compile_definitions(accelerator PRIVATE LV_X86_KERNELS)
endif()
