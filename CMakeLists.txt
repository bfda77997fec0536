cmake_minimum_required(VERSION 3.24)
project(lockstep VERSION 0.1.0 LANGUAGES CXX)

option(LOCKSTEP_TORCH "Build the layers that need PyTorch" ON)
option(LOCKSTEP_PYTHON "Build the Python extension, against the PyTorch that Python imports" OFF)
option(LOCKSTEP_TESTS "Build the C++ tests" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT LOCKSTEP_SANITIZE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>
                    -fno-semantic-interposition)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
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

if(LOCKSTEP_PYTHON)
  include(cmake/Python.cmake)
endif()

if(LOCKSTEP_TORCH)
  include(cmake/Torch.cmake)
  if(LOCKSTEP_TORCH_VERSION VERSION_LESS 2.11)
    message(FATAL_ERROR "Lockstep needs PyTorch 2.11 or later, and found ${LOCKSTEP_TORCH_VERSION}.")
  endif()

  # PyTorch's headers take far longer to parse than our own code, so each folder is compiled as one.
  add_library(lockstep SHARED)
  set_target_properties(lockstep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(folder comm replica api)
    file(GLOB sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
    target_sources(lockstep PRIVATE ${sources})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  add_library(lockstep::lockstep ALIAS lockstep)
  target_link_libraries(lockstep PUBLIC lockstep::torch PRIVATE lockstep_base ${CMAKE_DL_LIBS})
  target_link_options(lockstep PRIVATE LINKER:-Bsymbolic-functions)
  target_compile_features(lockstep PUBLIC cxx_std_20)
  target_include_directories(lockstep PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

  # See src/comm/gloo.cpp.
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT stubs/gloo/${header}.h CONTENT "")
  endforeach()
  target_include_directories(lockstep PRIVATE ${PROJECT_BINARY_DIR}/stubs)

  # The Python package is a prefix like any other: see wheel.install-dir in pyproject.toml.
  include(CMakePackageConfigHelpers)
  configure_file(cmake/lockstepConfig.cmake.in lockstepConfig.cmake @ONLY)
  write_basic_package_version_file(lockstepConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS lockstep EXPORT lockstepTargets LIBRARY DESTINATION lib)
  install(DIRECTORY include/lockstep DESTINATION include)
  install(EXPORT lockstepTargets NAMESPACE lockstep:: DESTINATION lib/cmake/lockstep)
  install(FILES cmake/Torch.cmake ${PROJECT_BINARY_DIR}/lockstepConfig.cmake
                ${PROJECT_BINARY_DIR}/lockstepConfigVersion.cmake DESTINATION lib/cmake/lockstep)
endif()

if(LOCKSTEP_PYTHON)
  # pybind11 comes with PyTorch, and has to be that very version.
  file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
  Python_add_library(_core MODULE WITH_SOABI ${binding_sources})
  target_include_directories(_core PRIVATE src)
  target_link_libraries(_core PRIVATE lockstep ${LOCKSTEP_TORCH_ROOT}/lib/libtorch_python.so)
  # PyTorch's libraries need no search path: whoever loads ours has loaded them before.
  set_target_properties(_core PROPERTIES UNITY_BUILD ON CXX_VISIBILITY_PRESET hidden
                                         INSTALL_RPATH "$ORIGIN/lib")

  file(CONFIGURE OUTPUT _built_with.py CONTENT "TORCH_VERSION = \"@TORCH_VERSION@\"\n" @ONLY)
  install(TARGETS _core LIBRARY DESTINATION .)
  install(FILES ${PROJECT_BINARY_DIR}/_built_with.py DESTINATION .)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(LOCKSTEP_TORCH)
    add_subdirectory(tests/api)
    add_subdirectory(benchmarks/cpp)
    add_executable(train examples/cpp/train.cpp)
    target_link_libraries(train PRIVATE lockstep::lockstep)
  endif()
endif()
