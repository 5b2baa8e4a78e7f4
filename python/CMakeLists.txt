find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The package is assembled in the build tree, so that PYTHONPATH=<build>/python imports it.
set(package ${CMAKE_CURRENT_BINARY_DIR}/pellucid)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/pellucid pellucid/*.py pellucid/py.typed)
foreach(module IN LISTS modules)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/pellucid/${module} ${package}/${module} SYMBOLIC)
endforeach()
# So that PyTorch finds the back end there too, as it finds an installed one.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/pellucid-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: pellucid\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\npellucid = pellucid._torch:backend\n")

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(pellucid_python NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
set_target_properties(pellucid_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_link_libraries(pellucid_python PRIVATE pellucid)
target_compile_definitions(pellucid_python PRIVATE PELLUCID_VERSION="${PROJECT_VERSION}")
# Bindings only forward, so a higher level would cost build time and gain nothing.
target_compile_options(pellucid_python PRIVATE $<$<NOT:$<BOOL:${CMAKE_COMPILE_WARNING_AS_ERROR}>>:-O1>)
# The way into a jitted function is the exception, since it is a large part of a small call.
set_source_files_properties(src/bind_jit.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_options(pellucid_python PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  nanobind_add_stub(pellucid_stubs INSTALL_TIME MODULE pellucid._core RECURSIVE COMPONENT python
    PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} OUTPUT_PATH pellucid OUTPUT pellucid/_core/__init__.pyi)
endif()
install(TARGETS pellucid_python LIBRARY DESTINATION pellucid COMPONENT python)
