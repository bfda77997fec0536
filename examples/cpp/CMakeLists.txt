# cmake -S . -B build -DCMAKE_PREFIX_PATH="$(lockstep --cmake-prefix)" && cmake --build build
cmake_minimum_required(VERSION 3.24)
project(train LANGUAGES CXX)

find_package(lockstep REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE lockstep::lockstep)
