# A user's project, which scripts/check-packages copies out of the tree.
cmake_minimum_required(VERSION 3.25)
project(application LANGUAGES CXX)

if(PELLUCID_SOURCE)
  add_subdirectory(${PELLUCID_SOURCE} pellucid)
else()
  find_package(pellucid 0.1 REQUIRED)
endif()

add_executable(application main.cpp)
target_link_libraries(application PRIVATE pellucid::pellucid)
