# cmake -S benchmarks/cpp -B build/bench -DCMAKE_PREFIX_PATH="$(lockstep --cmake-prefix)" [-DMPI_HOME=...]
cmake_minimum_required(VERSION 3.24)
project(lockstep_benchmarks LANGUAGES C CXX)

if(NOT TARGET lockstep::lockstep)
  find_package(lockstep REQUIRED)
endif()
add_compile_options(-O2)

add_executable(steps steps.cpp)
target_link_libraries(steps PRIVATE lockstep::lockstep)

find_package(MPI COMPONENTS C)
if(MPI_FOUND)
  add_executable(collectives collectives.cpp)
  target_link_libraries(collectives PRIVATE lockstep::lockstep MPI::MPI_C)
  target_compile_definitions(collectives PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
endif()
