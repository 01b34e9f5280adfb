# Builds the accelerator under AddressSanitizer, with the program that compares it to the stock backend.
cmake_minimum_required(VERSION 3.26)
project(compare CXX)

include(sanitizer.cmake)
add_subdirectory(../../native/accelerator accelerator)

add_executable(compare_kernels compare_kernels.cpp)
foreach(name ggml ggml-base)
  find_library(${name} llamavision-${name} PATHS "${library_dir}" NO_DEFAULT_PATH REQUIRED)
  target_link_libraries(compare_kernels PRIVATE accelerator "${${name}}")
endforeach()
