find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest SYSTEM
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(lockstep_tests ${sources})
target_link_libraries(lockstep_tests PRIVATE lockstep_base GTest::gtest_main)
add_test(NAME lockstep_tests COMMAND lockstep_tests)
