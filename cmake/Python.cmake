# Finds Python, and sets LOCKSTEP_TORCH_ROOT and TORCH_VERSION from the PyTorch that it imports.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -W ignore -c
          "import torch; print(torch.__version__, *torch.__path__, sep=';', end='')"
  OUTPUT_VARIABLE answers
  ERROR_VARIABLE complaint
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Lockstep builds against the PyTorch that you have, and ${Python_EXECUTABLE} "
                      "cannot import one. Install PyTorch, then run "
                      "`pip install --no-build-isolation .`\n${complaint}")
endif()
list(POP_FRONT answers TORCH_VERSION LOCKSTEP_TORCH_ROOT)
