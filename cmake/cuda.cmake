# Finds the CUDA toolkit, and chooses the GPUs to compile for.

# Sets `nvcc` to the compiler's path, or to a false value. JetPack and NVIDIA's installers leave it off PATH.
macro(find_nvcc)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc "${CMAKE_CUDA_COMPILER}")
  elseif(DEFINED ENV{CUDACXX})
    # It may have flags after the program.
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS nvcc_flags)
  else()
    find_program(nvcc nvcc NO_CACHE
      HINTS "${CUDAToolkit_ROOT}" ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
      PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  endif()
endmacro()

# Sets `result` to the compute capabilities of this machine's GPUs, such as 86, or to nothing.
function(local_capabilities result)
  set(jetpack "$ENV{LLAMAVISION_JETPACK}")
  if(NOT jetpack AND EXISTS /etc/nv_tegra_release)
    file(STRINGS /etc/nv_tegra_release release REGEX "^# R36 ")
    if(release)
      set(jetpack 6)
    endif()
  endif()
  # JetPack 6 runs only on Orin, so there is no need to ask the GPU, which is not visible while an image is built.
  if(jetpack MATCHES "^6(\\.|$)")
    set(${result} 87 PARENT_SCOPE)
    return()
  endif()
  # Under WSL, the program is in a folder that sudo and services leave off PATH.
  find_program(smi nvidia-smi NO_CACHE PATHS /usr/lib/wsl/lib)
  execute_process(COMMAND "${smi}" --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX REPLACE "[\r\n]+" ";" found "${listed}")
  list(FILTER found INCLUDE REGEX "^[0-9]+\\.[0-9]$")
  list(TRANSFORM found REPLACE "\\." "")
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Sets `result` to the architectures to compile for those GPUs. It leaves out a GPU that is too old for the toolkit.
function(architectures_for capabilities result)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${listed}")
  list(SORT known COMPARE NATURAL)
  set(architectures "")
  foreach(capability IN LISTS capabilities)
    # For a GPU that the toolkit does not know, the driver compiles the code of the nearest older one.
    set(nearest "")
    foreach(candidate IN LISTS known)
      if(candidate EQUAL capability)
        set(nearest ${candidate}-real)
      elseif(candidate LESS capability AND candidate LESS 120)  # ggml's code for 12.0 runs on no other GPU
        set(nearest ${candidate}-virtual)
      endif()
    endforeach()
    list(APPEND architectures ${nearest})
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()

# Sets `result` to whether this machine has an NVIDIA GPU, and a toolkit that can compile ggml for it.
function(can_build_cuda_here result)
  set(${result} OFF PARENT_SCOPE)
  local_capabilities(capabilities)
  if(NOT capabilities AND NOT EXISTS /etc/nv_tegra_release)
    return()
  endif()
  find_nvcc()
  architectures_for("${capabilities}" architectures)
  if(nvcc AND (architectures OR NOT capabilities))
    # A toolkit may lack cuBLAS, or refuse this machine's C++ compiler. Either would fail the install much later.
    set(probe "${CMAKE_BINARY_DIR}/cuda-probe")
    file(WRITE "${probe}.cu" "#include <cublas_v2.h>\n#include <nvml.h>\n")
    separate_arguments(flags NATIVE_COMMAND "${nvcc_flags} ${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
    if(DEFINED ENV{CUDAHOSTCXX})
      list(APPEND flags -ccbin "$ENV{CUDAHOSTCXX}")
    elseif(CMAKE_CUDA_HOST_COMPILER)
      list(APPEND flags -ccbin "${CMAKE_CUDA_HOST_COMPILER}")
    elseif(MSVC)
      list(APPEND flags -ccbin "${CMAKE_CXX_COMPILER}")
    endif()
    execute_process(COMMAND "${nvcc}" ${flags} -c "${probe}.cu" -o "${probe}.obj" RESULT_VARIABLE status)
    if(status EQUAL 0)
      set(${result} ON PARENT_SCOPE)
      return()
    endif()
  endif()
  message(WARNING "This machine has an NVIDIA GPU, and no CUDA toolkit that can compile for it. Building for the CPU.")
endfunction()

macro(set_up_cuda)
  find_nvcc()
  if(NOT nvcc)
    message(FATAL_ERROR "A CUDA build needs nvcc, and none was found. Install the CUDA toolkit "
      "(on a Jetson: sudo apt install nvidia-jetpack), or set CUDACXX to nvcc's path. ${or_cpu}")
  elseif(NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()

  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    if(DEFINED ENV{CUDAARCHS})
      set(architectures "$ENV{CUDAARCHS}")
    elseif(LLAMAVISION_COMPANION)
      string(REPLACE AMD64 x86_64 processor "${CMAKE_SYSTEM_PROCESSOR}")
      set(architectures "${LLAMAVISION_ARCHITECTURES_${processor}}")
    elseif(NOT LLAMAVISION_PORTABLE)
      local_capabilities(capabilities)
      architectures_for("${capabilities}" architectures)
      if(capabilities AND NOT architectures)
        message(FATAL_ERROR "${nvcc} cannot compile for this machine's GPU, whose compute capability is "
          "${capabilities}. Install an older CUDA toolkit, and set CUDACXX to its nvcc. ${or_cpu}")
      endif()
    endif()
    # If no architectures were found, ggml uses a list of its own.
    if(architectures)
      set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
    endif()
  endif()

  set(GGML_CUDA_FA_QUANTS "f16-f16;q8_0-q8_0" CACHE STRING "Attention is compiled only for the values of kv_cache_type")
  if(NOT LLAMAVISION_COMPANION)
    set(GGML_CUDA_COMPRESSION_MODE speed CACHE STRING "The modes that save more space need driver 550")
  endif()

  # One nvcc can take 2 GB, and an Orin Nano has more cores than it has memory for.
  cmake_host_system_information(RESULT megabytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR cuda_jobs "${megabytes} / 3000 + 1")
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS cuda=${cuda_jobs})
endmacro()

# Installs what the package reads before it loads ggml-cuda: see llamavision/_core/backends/cuda.py.
function(install_cuda_manifest destination)
  get_directory_property(toolkit DIRECTORY "${core_dir}/ggml/src/ggml-cuda" DEFINITION CUDAToolkit_VERSION)
  get_target_property(architectures ggml-cuda CUDA_ARCHITECTURES)
  list(JOIN architectures "\", \"" architectures)
  set(compressed false)
  if(toolkit VERSION_GREATER_EQUAL 12.8 AND GGML_CUDA_COMPRESSION_MODE MATCHES "^(size|balance)$")
    set(compressed true)
  endif()
  file(CONFIGURE OUTPUT cuda.json CONTENT [[{"format": 1, "build": "${build_id}", "toolkit": "${toolkit}",
    "architectures": ["${architectures}"], "compressed": ${compressed}}]])
  install(FILES "${CMAKE_BINARY_DIR}/cuda.json" DESTINATION ${destination} COMPONENT python)
endfunction()
