include(GoogleTest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(lockstep_tests ${sources})
target_link_libraries(lockstep_tests PRIVATE lockstep_base GTest::gtest_main)
add_test(NAME lockstep_tests COMMAND lockstep_tests)
