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
