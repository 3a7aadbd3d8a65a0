# cmake -S examples/cpp_engine -B build/engine -DPython_EXECUTABLE=$(which python)
# cmake --build build/engine
cmake_minimum_required(VERSION 3.18)
project(cpp_engine LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}"
                  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(attn_inputs_DIR "import attn_inputs; print(attn_inputs.get_cmake_dir())")
find_package(attn_inputs CONFIG REQUIRED)

# An engine would use find_package(Torch), which on a CUDA build also needs the CUDA toolkit.
ask_python(torch_root "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)")

Python_add_library(cpp_engine MODULE WITH_SOABI engine.cpp)
set_target_properties(cpp_engine PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden)
target_include_directories(cpp_engine SYSTEM PRIVATE "${torch_root}/include")
target_link_directories(cpp_engine PRIVATE "${torch_root}/lib")
target_link_libraries(cpp_engine PRIVATE attn_inputs::attn_inputs c10 torch_cpu torch_python)
