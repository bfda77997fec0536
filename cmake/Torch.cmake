# Defines lockstep_torch from the PyTorch that Python imports.
#
# PyTorch's own CMake package is not used: for a CUDA build it demands a CUDA compiler, which
# Lockstep does not need. pybind11 comes with PyTorch, and has to be that very version.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -W ignore -c [[
import torch
print(torch.__version__, int(torch.compiled_with_cxx11_abi()), *torch.__path__, sep=";", end="")
]]
  OUTPUT_VARIABLE answers
  ERROR_VARIABLE complaint
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Lockstep builds against the PyTorch that you have, and ${Python_EXECUTABLE} "
                      "cannot import one. Install PyTorch, then run "
                      "`pip install --no-build-isolation .`\n${complaint}")
endif()
list(POP_FRONT answers TORCH_VERSION torch_abi torch_package)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Lockstep needs PyTorch 2.11 or later, and found ${TORCH_VERSION}.")
endif()

# A wheel holds the libraries and headers itself. Under conda it links to the environment's.
set(torch_library_dir ${torch_package}/lib)
file(REAL_PATH ${torch_library_dir}/libc10.so c10)
cmake_path(SET torch_include_dir NORMALIZE ${c10}/../../include)

add_library(lockstep_torch INTERFACE)
target_include_directories(lockstep_torch SYSTEM INTERFACE
                           ${torch_include_dir} ${torch_include_dir}/torch/csrc/api/include)
target_compile_definitions(lockstep_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_abi})
target_link_libraries(lockstep_torch INTERFACE ${torch_library_dir}/libtorch_cpu.so
                                               ${torch_library_dir}/libc10.so)
set(TORCH_PYTHON_LIBRARY ${torch_library_dir}/libtorch_python.so)
