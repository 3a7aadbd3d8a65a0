# find_package(attn_inputs) gives the header-only target attn_inputs::attn_inputs.
if(NOT TARGET attn_inputs::attn_inputs)
  get_filename_component(_attn_inputs_include "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
  add_library(attn_inputs::attn_inputs INTERFACE IMPORTED)
  set_target_properties(attn_inputs::attn_inputs PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_attn_inputs_include}"
    INTERFACE_COMPILE_FEATURES cxx_std_17)
  unset(_attn_inputs_include)
endif()
