# Lays out the wheel: the module, the core's libraries and converter, and upstream's notices.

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
