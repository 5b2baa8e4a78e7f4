find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(pellucid_cli ${sources})
set_target_properties(pellucid_cli PROPERTIES OUTPUT_NAME pellucid RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(pellucid_cli PRIVATE pellucid pellucid_fmt CLI11::CLI11)
if(SKBUILD)
  install(TARGETS pellucid_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  if(BUILD_SHARED_LIBS)
    set_target_properties(pellucid_cli PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
  endif()
  install(TARGETS pellucid_cli)
endif()

# Optimising CLI11 would cost build time, and parsing a command line is quick anyway.
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS PELLUCID_VERSION="${PROJECT_VERSION}")
