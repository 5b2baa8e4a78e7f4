add_library(toy_backend STATIC custom_backend.cpp)
target_include_directories(toy_backend PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(toy_backend PUBLIC pellucid::core Threads::Threads)
