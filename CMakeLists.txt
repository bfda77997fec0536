cmake_minimum_required(VERSION 3.24)
project(lockstep LANGUAGES CXX)

option(LOCKSTEP_TORCH "Build the layers that need PyTorch, and the Python extension" ON)
option(LOCKSTEP_TESTS "Build the C++ tests" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -fno-semantic-interposition)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -g1
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
endif()

# The two lowest layers, which do not know PyTorch.
find_package(Threads REQUIRED)
file(GLOB base_sources CONFIGURE_DEPENDS src/shm/*.cpp src/watch/*.cpp)
add_library(lockstep_base OBJECT ${base_sources})
target_include_directories(lockstep_base PUBLIC src include)
target_link_libraries(lockstep_base PUBLIC Threads::Threads)
# Vectorise, but never fuse a multiply with an add: ranks on different processors must agree.
set_source_files_properties(src/shm/kernels.cpp PROPERTIES COMPILE_OPTIONS
                            "-fopenmp-simd;-ffp-contract=off;-fno-trapping-math")

if(LOCKSTEP_TORCH)
  include(cmake/Torch.cmake)

  file(GLOB torch_sources CONFIGURE_DEPENDS src/comm/*.cpp src/replica/*.cpp)
  add_library(lockstep SHARED ${torch_sources})
  target_link_libraries(lockstep PUBLIC lockstep_base lockstep_torch)
  # Most files need these headers, which take far longer to parse than our own code.
  target_precompile_headers(lockstep PRIVATE <torch/csrc/distributed/c10d/Backend.hpp>)

  # See src/comm/gloo.cpp.
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT stubs/gloo/${header}.h CONTENT "")
  endforeach()
  target_include_directories(lockstep PRIVATE ${PROJECT_BINARY_DIR}/stubs)

  file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
  Python_add_library(_core MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_core PRIVATE lockstep ${TORCH_PYTHON_LIBRARY})
  target_precompile_headers(_core PRIVATE <torch/csrc/utils/pybind.h>)
  # PyTorch's libraries need no search path: Python has loaded them before the extension.
  set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

  file(CONFIGURE OUTPUT _built_with.py CONTENT "TORCH_VERSION = \"@TORCH_VERSION@\"\n" @ONLY)
  install(TARGETS lockstep _core LIBRARY DESTINATION lockstep)
  install(FILES ${PROJECT_BINARY_DIR}/_built_with.py DESTINATION lockstep)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
