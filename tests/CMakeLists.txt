find_package(GTest REQUIRED)

# One program for each folder of tests, named test_<folder>.
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM folders REPLACE "/.*" "")
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test_${folder} ${sources})
  target_include_directories(test_${folder} PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(test_${folder} PRIVATE -O0)
  target_link_libraries(test_${folder} PRIVATE pellucid::core pellucid_fmt GTest::gtest_main)
  if(folder MATCHES "^(emulated|formats|models)$")
    target_link_libraries(test_${folder} PRIVATE pellucid::pellucid)
  endif()
  add_test(NAME ${folder} COMMAND test_${folder})
endforeach()

find_path(PELLUCID_CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
if(PELLUCID_CUDA_HEADERS)
  target_include_directories(test_backends SYSTEM PRIVATE ${PELLUCID_CUDA_HEADERS})
endif()

target_compile_definitions(test_emulated PRIVATE PELLUCID_METAL_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/emulated/include")

set_source_files_properties(backends/vulkan_test.cpp PROPERTIES INCLUDE_DIRECTORIES "${PELLUCID_KHRONOS_FOLDERS}")

# The conformance suite also runs on the example back end.
target_link_libraries(test_runtime PRIVATE toy_backend)

# tests/fuzz/run builds the fuzzers. This tells clang-tidy how to read their source.
add_library(fuzz_parsers OBJECT EXCLUDE_FROM_ALL fuzz/parsers.cpp)
target_include_directories(fuzz_parsers PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_parsers PRIVATE pellucid::pellucid)
