cmake_minimum_required(VERSION 3.25)
project(pellucid VERSION 0.1.0 LANGUAGES CXX)

option(PELLUCID_BUILD_CLI "Build the pellucid program" ${PROJECT_IS_TOP_LEVEL})
option(PELLUCID_BUILD_PYTHON "Build the Python module, for the interpreter in Python_EXECUTABLE" OFF)
option(PELLUCID_BUILD_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(PELLUCID_PRECOMPILE "Precompile common headers, which speeds a cold build but hides missing includes" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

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
# fmt's headers alone: src/base/format.cpp holds its compiled part.
add_library(pellucid_fmt INTERFACE)
target_include_directories(pellucid_fmt SYSTEM INTERFACE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(pellucid_fmt INTERFACE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_COMPILE_DEFINITIONS>)
# From this version on, <fmt/core.h> declares fmt::format only when asked to.
if(fmt_VERSION VERSION_GREATER_EQUAL 12.2)
  add_compile_definitions(FMT_DEPRECATED_HEAVY_CORE)
endif()

file(GLOB_RECURSE PELLUCID_CORE_SOURCES CONFIGURE_DEPENDS src/*.cpp)
file(GLOB PELLUCID_MODEL_SOURCES CONFIGURE_DEPENDS src/export/*.cpp src/formats/*.cpp src/models/*.cpp src/onnx/*.cpp)
list(REMOVE_ITEM PELLUCID_CORE_SOURCES ${PELLUCID_MODEL_SOURCES})

# pellucid::core is the compiler, the runtime and Tensor.
add_library(pellucid_core ${PELLUCID_CORE_SOURCES})
add_library(pellucid::core ALIAS pellucid_core)
target_compile_features(pellucid_core PUBLIC cxx_std_20)
target_include_directories(pellucid_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(pellucid_core PRIVATE $<BUILD_INTERFACE:pellucid_fmt> Threads::Threads ${CMAKE_DL_LIBS})

# The Khronos headers. Only the files that need them get their folder, which may hold much else.
find_path(PELLUCID_VULKAN_HEADERS vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include REQUIRED)
find_path(PELLUCID_SPIRV_HEADERS spirv/unified1/spirv.hpp HINTS ENV VULKAN_SDK PATH_SUFFIXES include REQUIRED)
file(GLOB PELLUCID_VULKAN_SOURCES src/backends/vulkan/*.cpp src/render/spirv*.cpp)
# Naming one of the compiler's own folders again would change its order of search, which breaks #include_next.
set(PELLUCID_KHRONOS_FOLDERS ${PELLUCID_VULKAN_HEADERS} ${PELLUCID_SPIRV_HEADERS})
list(REMOVE_ITEM PELLUCID_KHRONOS_FOLDERS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
set_source_files_properties(${PELLUCID_VULKAN_SOURCES} PROPERTIES INCLUDE_DIRECTORIES "${PELLUCID_KHRONOS_FOLDERS}")

set_source_files_properties(src/runtime/explain.cpp PROPERTIES COMPILE_DEFINITIONS PELLUCID_VERSION="${PROJECT_VERSION}")

# pellucid::pellucid adds files, models and export. It opens libcurl at run time and prefers archives of the other
# libraries, so that a program starts on a machine that has none of them.
find_package(nlohmann_json REQUIRED)
find_path(PELLUCID_CURL_HEADERS curl/curl.h REQUIRED)
find_path(PELLUCID_PCRE2_HEADERS pcre2.h REQUIRED)
find_path(PELLUCID_UTF8PROC_HEADERS utf8proc.h REQUIRED)
find_library(PELLUCID_PCRE2 NAMES libpcre2-8.a pcre2-8 NAMES_PER_DIR REQUIRED)
find_library(PELLUCID_UTF8PROC NAMES libutf8proc.a utf8proc NAMES_PER_DIR REQUIRED)

add_library(pellucid ${PELLUCID_MODEL_SOURCES})
add_library(pellucid::pellucid ALIAS pellucid)
target_include_directories(pellucid PRIVATE src)
target_include_directories(pellucid SYSTEM PRIVATE
  ${PELLUCID_CURL_HEADERS} ${PELLUCID_PCRE2_HEADERS} ${PELLUCID_UTF8PROC_HEADERS})
target_link_libraries(pellucid
  PUBLIC pellucid_core
  PRIVATE $<BUILD_INTERFACE:pellucid_fmt> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
    ${PELLUCID_PCRE2} ${PELLUCID_UTF8PROC} ${CMAKE_DL_LIBS})
# Inside a shared library, their symbols must not meet those of another copy in the process.
target_link_options(pellucid PUBLIC LINKER:--exclude-libs,libpcre2-8.a:libutf8proc.a)
include(cmake/export-runtime.cmake)

if(PELLUCID_PRECOMPILE)
  foreach(library IN ITEMS pellucid_core pellucid)
    target_precompile_headers(${library} PRIVATE <algorithm> <atomic> <cmath> <functional> <map> <memory> <mutex>
      <optional> <set> <span> <string> <unordered_map> <unordered_set> <variant> <vector>)
  endforeach()
endif()

# For find_package(pellucid). Until 1.0, each minor version may break the interface.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set_target_properties(pellucid pellucid_core PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} INSTALL_RPATH $ORIGIN
  DEFINE_SYMBOL "")
write_basic_package_version_file(pellucid-config-version.cmake COMPATIBILITY SameMinorVersion)
set_target_properties(pellucid_core PROPERTIES EXPORT_NAME core)
install(TARGETS pellucid pellucid_core EXPORT pellucid-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/pellucid TYPE INCLUDE)
install(EXPORT pellucid-targets NAMESPACE pellucid:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/pellucid)
install(FILES cmake/pellucid-config.cmake ${PROJECT_BINARY_DIR}/pellucid-config-version.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/pellucid)

if(PELLUCID_BUILD_CLI)
  add_subdirectory(cli)
endif()

if(PELLUCID_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(PELLUCID_BUILD_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
