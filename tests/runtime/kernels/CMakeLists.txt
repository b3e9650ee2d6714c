# The C++ tests of the kernel library. .ci/kernels builds and runs them.
cmake_minimum_required(VERSION 3.16)
project(quantize_tool_kernel_tests LANGUAGES CXX)

add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(../../../quantize_tool/runtime/kernels library)

find_package(Threads REQUIRED)
add_executable(compare_with_reference compare_with_reference.cpp)
target_link_libraries(compare_with_reference PRIVATE quantize_tool_objects Threads::Threads)

add_executable(fuzz_coded fuzz_coded.cpp)
target_link_libraries(fuzz_coded PRIVATE quantize_tool_objects)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # The library then asks for AMX on any processor. Only programs with the model are granted it.
  target_compile_definitions(quantize_tool_objects PRIVATE QT_TEST_AMX_ON_MODEL)
  add_library(amx_model OBJECT amx_model.cpp)
  target_link_options(amx_model INTERFACE -Wl,--wrap=syscall)
  target_link_libraries(compare_with_reference PRIVATE amx_model)
  add_executable(check_amx check_amx.cpp)
  target_link_libraries(check_amx PRIVATE quantize_tool_objects amx_model Threads::Threads)
endif()
