cmake_minimum_required(VERSION 3.26)
project(llamavision LANGUAGES NONE)

set(LLAMAVISION_BACKEND auto CACHE STRING "cpu, cuda or metal; auto is metal on Apple silicon and cpu elsewhere")
set(LLAMAVISION_CORE "" CACHE PATH "A checkout of llama.cpp to build in place of the pinned one")
option(LLAMAVISION_PORTABLE "Build every CPU variant, as a release wheel does, instead of this processor's" OFF)

include(cmake/core-source.cmake)
if(SKBUILD_STATE STREQUAL "sdist")
  return()
endif()

enable_language(C CXX)
include(cmake/core-build.cmake)
add_subdirectory(native)
include(cmake/install.cmake)
