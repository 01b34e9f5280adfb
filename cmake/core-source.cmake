# Sets core_dir, the patched llama.cpp tree to build; core_commit, that tree's commit; and build_id, which a companion
# wheel must share with the base wheel.

find_package(Python REQUIRED COMPONENTS Interpreter)
file(REAL_PATH "${CMAKE_CURRENT_LIST_DIR}/../vendor/llama.cpp" vendor_dir)

function(run_vendor_script script output)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${vendor_dir}/${script}" ${ARGN}
    OUTPUT_VARIABLE printed OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
  set(${output} "${printed}" PARENT_SCOPE)
endfunction()

if(LLAMAVISION_CORE)
  if(NOT EXISTS "${LLAMAVISION_CORE}/include/llama.h")
    message(FATAL_ERROR "LLAMAVISION_CORE=${LLAMAVISION_CORE} is not a checkout of llama.cpp")
  endif()
  file(REAL_PATH "${LLAMAVISION_CORE}" unpatched_dir)
  set(core_dir "${CMAKE_BINARY_DIR}/patched")
  set(core_commit custom)
else()
  run_vendor_script(fetch.py core_commit)
  set(unpatched_dir "${vendor_dir}/upstream")
  # The tree stays out of the build folder: each companion has its own folder, and ccache needs the same source paths.
  set(core_dir "${vendor_dir}/patched")
endif()

file(GLOB patches CONFIGURE_DEPENDS "${vendor_dir}/patches/*.patch")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches})
run_vendor_script(patch.py patches_hash "${unpatched_dir}" "${core_dir}")

file(STRINGS "${PROJECT_SOURCE_DIR}/pyproject.toml" version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX REPLACE ".*\"(.*)\".*" "\\1+${core_commit}.${patches_hash}" build_id "${version}")
