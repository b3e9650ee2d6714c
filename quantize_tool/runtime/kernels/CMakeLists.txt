# Builds the kernel library alone, with no Python and no onnxruntime. See docs/kernels.md.
cmake_minimum_required(VERSION 3.16)
project(quantize_tool_kernels LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use the vector types of GCC and Clang. Choose one of those.")
endif()
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

# setup.py compiles the same files with the same options. A file for another architecture is empty.
file(GLOB sources CONFIGURE_DEPENDS *.cpp simd/*.cpp)
add_library(quantize_tool_objects OBJECT ${sources})
target_compile_features(quantize_tool_objects PUBLIC cxx_std_17)
# A fused multiply-add rounds differently, and results must not depend on the instruction set.
target_compile_options(quantize_tool_objects PRIVATE -ffp-contract=off -fno-strict-aliasing)
target_include_directories(quantize_tool_objects PUBLIC ${PROJECT_SOURCE_DIR})
set_target_properties(quantize_tool_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

add_library(quantize_tool SHARED)
target_link_libraries(quantize_tool PRIVATE quantize_tool_objects)
if(CMAKE_SYSTEM_NAME MATCHES "Linux|Android")
  # Threads keep scratch memory whose destructor is in the library, so it must stay loaded.
  target_link_options(quantize_tool PRIVATE -Wl,-z,nodelete)
endif()
if(MINGW)
  # So that it needs no DLL of MinGW's, and neither does a program built from its objects.
  target_link_options(quantize_tool_objects INTERFACE -static)
  set_target_properties(quantize_tool PROPERTIES PREFIX "")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On Windows, GCC spills wide vectors to a stack that it aligns to 16 bytes only.
    target_compile_options(quantize_tool_objects PUBLIC -Wa,-muse-unaligned-vector-move)
  endif()
endif()
install(TARGETS quantize_tool)
