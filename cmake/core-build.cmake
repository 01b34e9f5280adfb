# Adds libllama, libmtmd and ggml with loadable backends. Sets core_libraries and core_backends.

# Upstream's options give way to the plain variables set here.
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(CMAKE_POLICY_DEFAULT_CMP0126 NEW)
set(BUILD_SHARED_LIBS ON)
set(GGML_BACKEND_DL ON)
set(LLAMA_BUILD_MTMD ON)
set(LLAMA_BUILD_COMMIT ${core_commit})
set(LLAMA_BUILD_NUMBER 0)
set(MTMD_VIDEO OFF)
# With git, ggml would stamp itself with the commit of whichever repository it lies in.
set(GIT_EXE OFF)

# Defaults that CMAKE_ARGS may change.
option(GGML_METAL "" OFF)
option(GGML_BLAS "" OFF)
option(GGML_CUDA_NCCL "" OFF)
option(GGML_OPENMP "ggml's own thread pool needs no libgomp, and cannot clash with another copy" OFF)

if(LLAMAVISION_PORTABLE)
  set(GGML_NATIVE OFF)
  set(GGML_CPU_ALL_VARIANTS ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # On x86 ggml refuses GGML_NATIVE for a loadable backend, so the features are chosen here.
  set(GGML_NATIVE OFF)
  if(MSVC)
    include("${core_dir}/ggml/src/ggml-cpu/cmake/FindSIMD.cmake")
  else()
    foreach(feature SSE42 AVX AVX2 BMI2 FMA F16C)
      set(GGML_${feature} OFF)
    endforeach()
    # A build folder may move to another machine. A hash of the processor's features goes into the compiler's flags,
    # so that the backend is compiled again there.
    execute_process(COMMAND "${CMAKE_C_COMPILER}" -march=native -dM -E -x c /dev/null OUTPUT_VARIABLE features)
    string(MD5 processor "${features}")
    set(cpu_flags -march=native -DLV_PROCESSOR=${processor})
  endif()
endif()

add_subdirectory("${core_dir}" core EXCLUDE_FROM_ALL)

if(cpu_flags)
  target_compile_options(ggml-cpu PRIVATE ${cpu_flags})
endif()

if(GGML_CUDA)
  set_property(TARGET ggml-cuda PROPERTY JOB_POOL_COMPILE cuda)
  if(MSVC)
    # Destructors must run for the exception of a failed allocation, although Clang's C++ library throws it.
    target_compile_options(ggml-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/EHa>")
  endif()
endif()

set(core_libraries mtmd llama ggml ggml-base)
# The backends are read from ggml's dependencies: in a reused build folder, its own list keeps those of earlier builds.
get_target_property(core_backends ggml MANUALLY_ADDED_DEPENDENCIES)

# The libraries get private names, so that another ggml package in the process cannot supply its own in their place.
foreach(library IN LISTS core_libraries)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME llamavision-${library})
endforeach()
if(WIN32)
  # MinGW would add "lib" to the names, and a backend that MSVC has built would then not find them.
  set_target_properties(${core_libraries} ${core_backends} PROPERTIES PREFIX "")
elseif(LINUX)
  set(exports "${CMAKE_CURRENT_LIST_DIR}/exports.map")
  set_property(TARGET llama mtmd APPEND PROPERTY LINK_OPTIONS "LINKER:--version-script=${exports}")
  set_property(TARGET llama mtmd APPEND PROPERTY LINK_DEPENDS "${exports}")
endif()

# A wheel needs no headers, and would store each version's symlink as a full copy.
set_property(TARGET ${core_libraries} ${core_backends} PROPERTY VERSION)
set_property(TARGET ${core_libraries} ${core_backends} PROPERTY SOVERSION)
set_property(TARGET ${core_libraries} PROPERTY PUBLIC_HEADER)
set_property(TARGET ${core_libraries} PROPERTY PRIVATE_HEADER)
