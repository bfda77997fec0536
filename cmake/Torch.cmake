# Defines lockstep::torch and LOCKSTEP_TORCH_VERSION, from the LibTorch or the PyTorch package at
# LOCKSTEP_TORCH_ROOT, or else from the first that CMAKE_PREFIX_PATH leads to.
#
# PyTorch's own CMake package is not used: for a CUDA build it demands a CUDA compiler, which
# Lockstep does not need. The paths that users set for that package work here too.

find_library(LOCKSTEP_C10 c10 NO_CACHE
  HINTS ${LOCKSTEP_TORCH_ROOT} ${TORCH_INSTALL_PREFIX} PATH_SUFFIXES lib ../../lib
  NO_DEFAULT_PATH)
find_library(LOCKSTEP_C10 c10 NO_CACHE HINTS ${Torch_DIR}/.. PATH_SUFFIXES ../../lib)
if(NOT LOCKSTEP_C10)
  message(FATAL_ERROR "Lockstep needs LibTorch or PyTorch. Add its folder to CMAKE_PREFIX_PATH.")
endif()

# Under conda, the package only links to the environment's libraries, and the headers lie by those.
file(REAL_PATH ${LOCKSTEP_C10} lockstep_c10)
cmake_path(GET lockstep_c10 PARENT_PATH LOCKSTEP_TORCH_LIB)
cmake_path(SET lockstep_torch_include NORMALIZE ${LOCKSTEP_TORCH_LIB}/../include)

file(STRINGS ${lockstep_torch_include}/torch/headeronly/version.h lockstep_numbers
     REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM lockstep_numbers REPLACE "[^0-9]" "")
list(JOIN lockstep_numbers . LOCKSTEP_TORCH_VERSION)

if(NOT TARGET lockstep::torch)
  add_library(lockstep::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep::torch INTERFACE
    ${lockstep_torch_include} ${lockstep_torch_include}/torch/csrc/api/include)
  target_link_libraries(lockstep::torch INTERFACE
    ${LOCKSTEP_TORCH_LIB}/libtorch_cpu.so ${lockstep_c10})
  # Programs also need libtorch.so, which brings in the devices, and of which they use no symbol.
  # PyTorch may bring a newer C++ library than the linker's own.
  set(lockstep_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
  target_link_options(lockstep::torch INTERFACE
    "$<${lockstep_program}:LINKER:--allow-shlib-undefined>"
    "$<${lockstep_program}:LINKER:--push-state,--no-as-needed,${LOCKSTEP_TORCH_LIB}/libtorch.so,--pop-state>")
endif()
