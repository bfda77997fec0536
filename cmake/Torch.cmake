# Defines lockstep_torch from the PyTorch that Python imports.
#
# PyTorch's own CMake package is not used: for a CUDA build it demands a CUDA compiler, which
# Lockstep does not need. pybind11 comes with PyTorch, and has to be that very version.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -W ignore -c [[
import torch
from torch.utils import cpp_extension as paths
abi = int(torch.compiled_with_cxx11_abi())
print(torch.__version__, abi, paths.library_paths()[0], *paths.include_paths(), sep=";", end="")
]]
  OUTPUT_VARIABLE answers
  ERROR_VARIABLE complaint
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Lockstep builds against the PyTorch that you have, and ${Python_EXECUTABLE} "
                      "cannot import one. Install PyTorch, then run "
                      "`pip install --no-build-isolation .`\n${complaint}")
endif()
list(POP_FRONT answers TORCH_VERSION torch_abi torch_library_dir)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Lockstep needs PyTorch 2.11 or later, and found ${TORCH_VERSION}.")
endif()

add_library(lockstep_torch INTERFACE)
foreach(directory IN LISTS answers)
  if(IS_DIRECTORY ${directory})
    target_include_directories(lockstep_torch SYSTEM INTERFACE ${directory})
  endif()
endforeach()
target_compile_definitions(lockstep_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_abi})
target_link_libraries(lockstep_torch INTERFACE ${torch_library_dir}/libtorch_cpu.so
                                               ${torch_library_dir}/libc10.so)
set(TORCH_PYTHON_LIBRARY ${torch_library_dir}/libtorch_python.so)
