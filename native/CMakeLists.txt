# The extension module: cffi writes the glue from ffi/, and CMake compiles it with our own C++.

add_subdirectory(accelerator)

# These files are ours, but they need libllama's private classes.
target_sources(llama PRIVATE mllama/model.cpp private_state.cpp)
set_source_files_properties(mllama/model.cpp TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set(ffi "${CMAKE_CURRENT_SOURCE_DIR}/ffi")
set(glue "${CMAKE_CURRENT_BINARY_DIR}/_native.c")
set(own_headers bridge.h accelerator/accelerator.h towers/towers.h)
list(TRANSFORM own_headers PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
add_custom_command(OUTPUT "${glue}" VERBATIM
  COMMAND Python::Interpreter "${ffi}/generate.py" "${glue}" "${ffi}/core.h" ${own_headers}
  DEPENDS "${ffi}/generate.py" "${ffi}/core.h" ${own_headers})

if(LLAMAVISION_WINDOWS_PYTHON)
  # FindPython would take the headers of the Python that runs the build.
  add_library(_native MODULE)
  set_target_properties(_native PROPERTIES PREFIX "" SUFFIX .pyd)
  target_compile_definitions(_native PRIVATE MS_WIN64 Py_LIMITED_API=0x030a0000)
  target_include_directories(_native PRIVATE "${LLAMAVISION_WINDOWS_PYTHON}/include")
  target_link_libraries(_native PRIVATE "${LLAMAVISION_WINDOWS_PYTHON}/libs/python3.lib")
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  # Free-threaded Python has no stable ABI before 3.15.
  if(SKBUILD_SABI_VERSION)
    set(stable_abi USE_SABI ${SKBUILD_SABI_VERSION})
  endif()
  python_add_library(_native MODULE WITH_SOABI ${stable_abi})
endif()
target_sources(_native PRIVATE "${glue}"
  bridge.cpp dot_products.cpp logs.cpp mapped_weights.cpp sampling.cpp towers/mllama.cpp towers/siglip.cpp towers/tower.cpp)
target_include_directories(_native PRIVATE . towers "${core_dir}/src")
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_definitions(_native PRIVATE LV_CORE_COMMIT="${core_commit}")
target_link_libraries(_native PRIVATE accelerator ${core_libraries})
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden)
