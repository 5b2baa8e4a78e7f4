add_executable(overheads EXCLUDE_FROM_ALL overheads.cpp)
target_link_libraries(overheads PRIVATE pellucid::core)
