# Lays out a companion wheel: the CUDA backend and its manifest, for a base wheel of the same build.

if(LLAMAVISION_CORE)
  message(FATAL_ERROR "A companion must match a release's llama.cpp. With your own, build the whole package with LLAMAVISION_BACKEND=cuda.")
endif()

get_directory_property(major DIRECTORY "${core_dir}/ggml/src/ggml-cuda" DEFINITION CUDAToolkit_VERSION_MAJOR)
if(NOT major EQUAL LLAMAVISION_CUDA_MAJOR)
  message(FATAL_ERROR "${LLAMAVISION_COMPANION} needs CUDA ${LLAMAVISION_CUDA_MAJOR}, and the toolkit found is ${major}. Set CUDACXX to the right nvcc.")
endif()

# The package loads what the backend needs beforehand, by full path, so it has no search path.
set(package llamavision_${LLAMAVISION_COMPANION})
install(TARGETS ggml-cuda LIBRARY DESTINATION ${package} COMPONENT python)
install_cuda_manifest(${package})
install(FILES LICENSE DESTINATION "${SKBUILD_METADATA_DIR}/licenses" COMPONENT python)
install(FILES "${core_dir}/LICENSE" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/llama.cpp" COMPONENT python)
