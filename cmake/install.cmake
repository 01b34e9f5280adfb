# Lays out the wheel: the module, llama.cpp's libraries and converter, and upstream's notices.

add_custom_target(llamavision DEPENDS _native ${core_backends})

if(APPLE)
  set(here "@loader_path")
else()
  set(here "$ORIGIN")
endif()
set_target_properties(_native PROPERTIES INSTALL_RPATH "${here}/lib")
set_target_properties(${core_libraries} ${core_backends} PROPERTIES INSTALL_RPATH "${here}")

install(TARGETS _native LIBRARY DESTINATION llamavision COMPONENT python)
install(TARGETS ${core_libraries} ${core_backends}
  LIBRARY DESTINATION llamavision/lib COMPONENT python
  RUNTIME DESTINATION llamavision/lib COMPONENT python)

file(CONFIGURE OUTPUT build.json CONTENT [[{"format": 1, "build": "${build_id}"}]])
install(FILES "${CMAKE_BINARY_DIR}/build.json" DESTINATION llamavision/lib COMPONENT python)

if(GGML_CUDA)
  install_cuda_manifest(llamavision/lib)
  # The toolkit need not be on the loader's path.
  get_filename_component(toolkit_libraries "${CUDA_cudart_LIBRARY}" DIRECTORY)
  set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH "${toolkit_libraries}")
  set_property(TARGET ggml-cuda PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
endif()

if(GGML_HEXAGON)
  # ggml builds the programs that run on the NPU separately, and looks for them beside its backend.
  set(hexagon "${core_dir}/ggml/src/ggml-hexagon")
  get_directory_property(projects DIRECTORY "${hexagon}" DEFINITION HTP_PROJECTS)
  get_directory_property(programs DIRECTORY "${hexagon}" DEFINITION HTP_SKELS)
  get_directory_property(signatures DIRECTORY "${hexagon}" DEFINITION LIBGGML_HTP_CAT)
  add_dependencies(llamavision ${projects})
  install(FILES ${programs} ${signatures} DESTINATION llamavision/lib COMPONENT python)
endif()

set(converter llamavision/lib/converter)
set(python_files COMPONENT python FILES_MATCHING PATTERN "*.py" PATTERN "__pycache__" EXCLUDE)
install(FILES "${core_dir}/convert_hf_to_gguf.py" DESTINATION ${converter} COMPONENT python)
install(DIRECTORY "${core_dir}/conversion" "${core_dir}/tools/mtmd/legacy-models" DESTINATION ${converter} ${python_files})
install(DIRECTORY "${core_dir}/gguf-py/gguf" DESTINATION ${converter}/gguf-py ${python_files})

if(SKBUILD_METADATA_DIR)
  set(notices "${SKBUILD_METADATA_DIR}/licenses/llama.cpp")
  install(FILES "${core_dir}/LICENSE" DESTINATION "${notices}" COMPONENT python)
  install(DIRECTORY "${core_dir}/licenses/" "${core_dir}/vendor/hash" DESTINATION "${notices}"
    COMPONENT python FILES_MATCHING PATTERN "LICENSE*")
endif()
