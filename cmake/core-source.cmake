# Sets core_dir, the llama.cpp tree to build; core_commit, which names it; and build_id, which a companion must share.

find_package(Python REQUIRED COMPONENTS Interpreter)

if(LLAMAVISION_CORE)
  if(NOT EXISTS "${LLAMAVISION_CORE}/include/llama.h")
    message(FATAL_ERROR "LLAMAVISION_CORE=${LLAMAVISION_CORE} is not a checkout of llama.cpp")
  endif()
  file(REAL_PATH "${LLAMAVISION_CORE}" core_dir)
  set(core_commit custom)
else()
  set(core_dir "${CMAKE_CURRENT_LIST_DIR}/../vendor/llama.cpp")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${core_dir}/fetch.py"
    OUTPUT_VARIABLE core_commit OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH "${core_dir}/upstream" core_dir)
endif()

file(STRINGS "${PROJECT_SOURCE_DIR}/pyproject.toml" version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX REPLACE ".*\"(.*)\".*" "\\1+${core_commit}" build_id "${version}")
