# The device module, built against the ggml under the folder SNUG_GGML.
unset(ggml_headers CACHE)
unset(ggml_base CACHE)
# Besides an installed ggml, these find a built checkout of ggml or of llama.cpp.
find_path(ggml_headers ggml-backend.h PATHS ${SNUG_GGML} PATH_SUFFIXES include ggml/include
          NO_DEFAULT_PATH)
find_library(ggml_base ${CMAKE_SHARED_LIBRARY_PREFIX}ggml-base${CMAKE_SHARED_LIBRARY_SUFFIX}
             PATHS ${SNUG_GGML} NO_DEFAULT_PATH
             PATH_SUFFIXES lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE} build/bin build/src)
if(NOT ggml_headers OR NOT ggml_base)
  set(missing "${SNUG_GGML}")
  set(SNUG_GGML "" CACHE PATH "" FORCE)
  message(FATAL_ERROR "${missing} does not hold both ggml-backend.h and a shared libggml-base. "
                      "Install ggml with -DBUILD_SHARED_LIBS=ON, then run: make ggml GGML=PREFIX")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml_base})

# The headers do not say which ggml they belong to, so ask the library beside them.
try_run(ggml_ran ggml_linked ${CMAKE_BINARY_DIR}/ggml_version ${CMAKE_CURRENT_LIST_DIR}/version.c
        LINK_LIBRARIES ${ggml_base} CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${ggml_headers}
        COMPILE_OUTPUT_VARIABLE ggml_complaint RUN_OUTPUT_VARIABLE ggml_version)
if(NOT ggml_linked OR NOT ggml_ran EQUAL 0)
  set(SNUG_GGML "" CACHE PATH "" FORCE)
  message(FATAL_ERROR "A program cannot use ${ggml_base}:\n${ggml_complaint}${ggml_version}")
endif()

add_library(ggml INTERFACE)
target_include_directories(ggml SYSTEM INTERFACE ${ggml_headers})
target_link_libraries(ggml INTERFACE ${ggml_base})

# The delta net came in ggml 0.9.8, and has one more argument from 0.15 on.
file(READ ${ggml_headers}/ggml.h ggml_header)
string(REGEX MATCH "ggml_gated_delta_net\\([^)]*\\)" delta_net "${ggml_header}")
string(REGEX MATCHALL "," delta_net_commas "${delta_net}")
list(LENGTH delta_net_commas delta_net_arguments)

file(GLOB module_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
list(FILTER module_sources EXCLUDE REGEX "/version.c$")
add_executable(snug-ggml ${module_sources})
target_compile_definitions(snug-ggml PRIVATE "BUILT_FOR_GGML=\"${ggml_version}\""
                                             DELTA_NET_ARGUMENTS=${delta_net_arguments})
target_include_directories(snug-ggml PRIVATE src)
target_link_libraries(snug-ggml PRIVATE snug_static ggml ${CMAKE_DL_LIBS} m)
add_dependencies(snug snug-ggml)

if(SNUG_TESTS)
  add_library(ggml_shim MODULE tests/backend/device/shim.c)
  set_target_properties(ggml_shim PROPERTIES LIBRARY_OUTPUT_DIRECTORY tests)
  target_link_libraries(ggml_shim PRIVATE ggml ${CMAKE_DL_LIBS})
endif()
