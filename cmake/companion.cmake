# Lays out a companion wheel: one GPU backend and its manifest, for a base wheel of the same build.

if(LLAMAVISION_CORE)
  message(FATAL_ERROR "A companion must match a release's llama.cpp. "
    "With your own, build the whole package with LLAMAVISION_BACKEND=${LLAMAVISION_BACKEND}.")
endif()

set(package llamavision_${LLAMAVISION_COMPANION})
if(GGML_CUDA)
  get_directory_property(major DIRECTORY "${core_dir}/ggml/src/ggml-cuda" DEFINITION CUDAToolkit_VERSION_MAJOR)
  if(NOT major EQUAL LLAMAVISION_CUDA_MAJOR)
    message(FATAL_ERROR "${LLAMAVISION_COMPANION} needs CUDA ${LLAMAVISION_CUDA_MAJOR}, and the toolkit found is ${major}. Set CUDACXX to the right nvcc.")
  endif()
  install_cuda_manifest(${package})
else()
  file(CONFIGURE OUTPUT vulkan.json CONTENT [[{"format": 1, "build": "${build_id}"}]])
  install(FILES "${CMAKE_BINARY_DIR}/vulkan.json" DESTINATION ${package} COMPONENT python)
endif()

# The backend needs no RPATH, as the package first loads the libraries that it depends on, by their full paths.
install(TARGETS ggml-${LLAMAVISION_BACKEND} LIBRARY DESTINATION ${package} COMPONENT python)
install(FILES LICENSE DESTINATION "${SKBUILD_METADATA_DIR}/licenses" COMPONENT python)
install(FILES "${core_dir}/LICENSE" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/llama.cpp" COMPONENT python)
