# Times single layers of the kernel library. docs/kernels.md has the commands.
cmake_minimum_required(VERSION 3.16)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(quantize_tool_kernel_benchmark LANGUAGES CXX)

add_subdirectory(../../quantize_tool/runtime/kernels library EXCLUDE_FROM_ALL)
add_executable(time_kernels time_kernels.cpp)
target_include_directories(time_kernels PRIVATE ../../tests/runtime/kernels)
target_link_libraries(time_kernels PRIVATE quantize_tool_objects)
