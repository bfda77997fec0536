# Tests of the public C++ API. tests/python/test_cpp.py builds them against the installed package.
cmake_minimum_required(VERSION 3.24)
project(lockstep_api_tests LANGUAGES CXX)

if(NOT TARGET lockstep::lockstep)
  find_package(lockstep REQUIRED)
endif()
include(../cpp/GoogleTest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(api_tests ${sources})
target_link_libraries(api_tests PRIVATE lockstep::lockstep GTest::gtest_main)
set_target_properties(api_tests PROPERTIES UNITY_BUILD ON)

add_executable(partner partner.cpp)
target_link_libraries(partner PRIVATE lockstep::lockstep)
