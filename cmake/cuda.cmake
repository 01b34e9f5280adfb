# Finds the CUDA toolkit, and chooses the GPUs to compile for.

# JetPack and NVIDIA's installers leave nvcc off PATH.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc NO_CACHE
    HINTS "${CUDAToolkit_ROOT}" ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  if(NOT nvcc)
    message(FATAL_ERROR
      "A CUDA build needs nvcc, and none was found. Install the CUDA toolkit "
      "(on a Jetson: sudo apt install nvidia-jetpack), or set CUDACXX to nvcc's path.")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
endif()

# Sets `result` to the architectures of this machine's GPUs, or to nothing.
function(local_architectures result)
  set(jetpack "$ENV{LLAMAVISION_JETPACK}")
  if(NOT jetpack AND EXISTS /etc/nv_tegra_release)
    file(STRINGS /etc/nv_tegra_release release REGEX "^# R36 ")
    if(release)
      set(jetpack 6)
    endif()
  endif()
  # JetPack 6 runs only on Orin, so there is no need to ask the GPU, which is not visible while an image is built.
  if(jetpack STREQUAL "6")
    set(${result} 87-real PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
  if(found MATCHES "^[0-9.\r\n]+$")
    string(REGEX MATCHALL "[0-9.]+" found "${found}")
    list(TRANSFORM found REPLACE "([0-9]+)\\.([0-9])" "\\1\\2-real")
    list(REMOVE_DUPLICATES found)
    set(${result} "${found}" PARENT_SCOPE)
  endif()
endfunction()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  if(DEFINED ENV{CUDAARCHS})
    set(architectures "$ENV{CUDAARCHS}")
  elseif(LLAMAVISION_COMPANION)
    set(architectures "${LLAMAVISION_ARCHITECTURES_${CMAKE_SYSTEM_PROCESSOR}}")
  elseif(NOT LLAMAVISION_PORTABLE)
    local_architectures(architectures)
  endif()
  # If no architectures were found, ggml uses a list of its own.
  if(architectures)
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
  endif()
endif()

set(GGML_CUDA_FA_QUANTS f16-f16 CACHE STRING "The attention cache is never quantised, so those kernels are left out")

# One nvcc can take 2 GB, and an Orin Nano has more cores than it has memory for.
cmake_host_system_information(RESULT megabytes QUERY TOTAL_PHYSICAL_MEMORY)
math(EXPR cuda_jobs "${megabytes} / 3000 + 1")
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cuda=${cuda_jobs})

# Installs what the package reads before it loads ggml-cuda: see llamavision/_core/backends/cuda.py.
function(install_cuda_manifest destination)
  get_directory_property(toolkit DIRECTORY "${core_dir}/ggml/src/ggml-cuda" DEFINITION CUDAToolkit_VERSION)
  get_target_property(architectures ggml-cuda CUDA_ARCHITECTURES)
  list(JOIN architectures "\", \"" architectures)
  file(CONFIGURE OUTPUT cuda.json CONTENT
    [[{"format": 1, "build": "${build_id}", "toolkit": "${toolkit}", "architectures": ["${architectures}"]}]])
  install(FILES "${CMAKE_BINARY_DIR}/cuda.json" DESTINATION ${destination} COMPONENT python)
endfunction()
