# Chooses the GPU's backend, and turns on ggml's option for it.

include("${CMAKE_CURRENT_LIST_DIR}/cuda.cmake")

# A build for this machine keeps its choice in this file, so that installing again to add an extra loses no backend.
if(NOT LLAMAVISION_PORTABLE AND NOT LLAMAVISION_COMPANION AND NOT CMAKE_CROSSCOMPILING)
  set(last_install "${PROJECT_SOURCE_DIR}/.last-install.cmake")
endif()
if(last_install AND NOT LLAMAVISION_BACKEND)
  include("${last_install}" OPTIONAL RESULT_VARIABLE is_remembered)
  if(is_remembered)
    message(STATUS "Keeping the last install's backend, ${LLAMAVISION_BACKEND}. Set LLAMAVISION_BACKEND to change it.")
  endif()
endif()

# ggml's own flag can turn CUDA off too.
if(DEFINED GGML_CUDA AND NOT GGML_CUDA AND LLAMAVISION_BACKEND MATCHES "^(|auto|cuda)$")
  set(LLAMAVISION_BACKEND cpu)
endif()

if(NOT LLAMAVISION_BACKEND OR LLAMAVISION_BACKEND STREQUAL "auto")
  set(LLAMAVISION_BACKEND auto)
  if(APPLE AND CMAKE_SYSTEM_PROCESSOR STREQUAL "arm64")
    set(LLAMAVISION_BACKEND metal)
  elseif(last_install)
    can_build_cuda_here(has_cuda)
    if(has_cuda)
      set(LLAMAVISION_BACKEND cuda)
    endif()
  endif()
endif()

if(LLAMAVISION_BACKEND MATCHES "^(cuda|metal|opencl|vulkan)$")
  string(TOUPPER "GGML_${LLAMAVISION_BACKEND}" option)
  set(${option} ON)
elseif(NOT LLAMAVISION_BACKEND MATCHES "^(auto|cpu)$")
  message(FATAL_ERROR "LLAMAVISION_BACKEND is '${LLAMAVISION_BACKEND}'; use auto, cpu, cuda, metal, opencl or vulkan. "
    "For ggml's other backends pass its own flag, as in CMAKE_ARGS=-DGGML_HIP=ON.")
endif()

set(or_cpu "To build for the CPU alone, set LLAMAVISION_BACKEND=cpu.")

if(GGML_CUDA)
  set_up_cuda()
endif()

if(GGML_METAL AND NOT APPLE)
  message(FATAL_ERROR "LLAMAVISION_BACKEND=metal needs macOS")
endif()

if(GGML_OPENCL)
  find_package(OpenCL QUIET)
  if(NOT OpenCL_FOUND)
    message(FATAL_ERROR "An OpenCL build needs OpenCL's headers and loader. Install them "
      "(on Debian or Ubuntu: sudo apt install ocl-icd-opencl-dev). ${or_cpu}")
  endif()
endif()

if(GGML_VULKAN)
  find_package(Vulkan QUIET COMPONENTS glslc)
  if(NOT Vulkan_FOUND OR NOT Vulkan_glslc_FOUND)
    message(FATAL_ERROR
      "A Vulkan build needs Vulkan's headers and loader, SPIR-V's headers and glslc. Install them (on Ubuntu 24.04: "
      "sudo apt install libvulkan-dev spirv-headers glslc), or set VULKAN_SDK to LunarG's SDK. ${or_cpu}")
  endif()
endif()

# Has the install write the file of the last install: the backend, ggml's flags for others, and where their tools are.
# A setting that the next install is given wins over the remembered one.
function(remember_backends)
  set(script "set(LLAMAVISION_BACKEND ${LLAMAVISION_BACKEND})\n")
  foreach(backend BLAS CANN CUDA HEXAGON HIP METAL MUSA OPENCL OPENVINO SYCL VULKAN WEBGPU)
    if(GGML_${backend})
      string(APPEND script "set(GGML_${backend} ON CACHE BOOL \"\")\n")
    endif()
  endforeach()
  foreach(name CUDAARCHS CUDACXX CUDAHOSTCXX VULKAN_SDK)
    if(DEFINED ENV{${name}})
      string(APPEND script "if(NOT DEFINED ENV{${name}})\n  set(ENV{${name}} [[$ENV{${name}}]])\nendif()\n")
    endif()
  endforeach()
  file(WRITE "${CMAKE_BINARY_DIR}/last-install.cmake" "${script}")
  install(CODE "file(COPY_FILE [[${CMAKE_BINARY_DIR}/last-install.cmake]] [[${last_install}]])" COMPONENT python)
endfunction()

if(last_install)
  remember_backends()
endif()
