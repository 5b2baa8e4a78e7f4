# Makes string literals of the C runtime that `export` writes out, for src/export/c_text.cpp to include.
file(GLOB runtime_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/export/runtime/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${runtime_files})
set(runtime_literals "")
foreach(path IN LISTS runtime_files)
  cmake_path(GET path FILENAME file_name)
  file(READ ${path} text)
  string(APPEND runtime_literals "{\"${file_name}\", R\"runtime(${text})runtime\"},\n")
endforeach()
# Through a copy, so that an unchanged text rebuilds nothing.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(WRITE ${generated}/export_runtime.new "${runtime_literals}")
file(COPY_FILE ${generated}/export_runtime.new ${generated}/export_runtime.inc ONLY_IF_DIFFERENT)
set_source_files_properties(src/export/c_text.cpp PROPERTIES INCLUDE_DIRECTORIES ${generated})
