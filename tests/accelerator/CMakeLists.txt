# Builds the accelerator under AddressSanitizer, with the program that compares it to the stock backend.
cmake_minimum_required(VERSION 3.26)
project(compare CXX)

add_compile_options(-O1 -fsanitize=address -fno-omit-frame-pointer)
add_link_options(-fsanitize=address)
add_subdirectory(../../native/accelerator accelerator)

add_executable(compare compare.cpp)
foreach(name ggml ggml-base)
  find_library(${name} llamavision-${name} PATHS "${library_dir}" NO_DEFAULT_PATH REQUIRED)
  target_link_libraries(compare PRIVATE accelerator "${${name}}")
endforeach()
