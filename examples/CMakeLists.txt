add_library(toy_backend STATIC custom_backend.cpp)
target_include_directories(toy_backend PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(toy_backend PUBLIC pellucid::core Threads::Threads)

add_executable(use_custom_backend use_custom_backend.cpp)
target_link_libraries(use_custom_backend PRIVATE toy_backend)
add_test(NAME use_custom_backend COMMAND use_custom_backend)
set_tests_properties(use_custom_backend PROPERTIES
  PASS_REGULAR_EXPRESSION "on TOY is 54\\.\nTOY cannot run kernel .* it needs float64")

add_executable(embed_sentences embed_sentences.cpp)
target_link_libraries(embed_sentences PRIVATE pellucid::pellucid Threads::Threads)

add_executable(custom_kernels custom_kernels.cpp)
target_link_libraries(custom_kernels PRIVATE pellucid::core)
add_test(NAME custom_kernels COMMAND custom_kernels)

add_executable(finetune_gpt2 finetune_gpt2.cpp)
target_link_libraries(finetune_gpt2 PRIVATE pellucid::pellucid)

find_package(ZLIB)
if(ZLIB_FOUND)
  add_executable(fashion_mnist fashion_mnist.cpp)
  target_link_libraries(fashion_mnist PRIVATE pellucid::core ZLIB::ZLIB)
endif()
