cmake_minimum_required(VERSION 3.25)
project(pellucid VERSION 0.1.0 LANGUAGES CXX)

option(PELLUCID_BUILD_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(PELLUCID_CCACHE ccache)
if(PELLUCID_CCACHE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${PELLUCID_CCACHE})
endif()

# The interpreter is the oracle, so the host compiler may not fuse its multiplies and adds.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)

find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE PELLUCID_SOURCES CONFIGURE_DEPENDS src/*.cpp)
add_library(pellucid ${PELLUCID_SOURCES})
add_library(pellucid::pellucid ALIAS pellucid)
target_compile_features(pellucid PUBLIC cxx_std_20)
target_include_directories(pellucid PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(pellucid PRIVATE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})

if(PELLUCID_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
