cmake_minimum_required(VERSION 3.18)
project(snug VERSION 0.1.0 LANGUAGES C)

option(SNUG_TESTS "Build the unit tests" OFF)
set(SNUG_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(SNUG_GGML "" CACHE PATH "The ggml to build the device module for; empty builds none")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Without contraction, a result does not depend on which loop the compiler chose to fuse.
add_compile_options(-Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes -Werror
                    -ffp-contract=off -fno-math-errno)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
if(SNUG_SANITIZE)
  # Instrumented code takes much longer to optimise, and draws false warnings.
  add_compile_options(-O1 -g1 -Wno-error -fsanitize=${SNUG_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SNUG_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET yajl libpcre2-8 libutf8proc nettle)
# Only the headers of these are used here. The libraries are loaded when they are needed.
pkg_check_modules(LOADED REQUIRED libcurl hwloc>=2.1 libedit libmicrohttpd)
set_property(TARGET PkgConfig::DEPS APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES
             ${LOADED_INCLUDE_DIRS})
set_property(TARGET PkgConfig::DEPS APPEND PROPERTY INTERFACE_LINK_LIBRARIES ${CMAKE_DL_LIBS})

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
# The program, the modules and the kernel sets are built with settings of their own.
list(FILTER library_sources EXCLUDE REGEX
     "^${CMAKE_SOURCE_DIR}/src/(os|cli|server|cluster/mpi|backend/device/ggml|backend/cpu/[^/]+)/")
include(src/os/sources.cmake)
include(src/backend/cpu/kernels.cmake OPTIONAL)

add_library(snug_objects OBJECT ${library_sources} ${os_sources} ${kernel_sources})
target_include_directories(snug_objects PUBLIC include src)
target_link_libraries(snug_objects PUBLIC PkgConfig::DEPS Threads::Threads m)

add_library(snug_static STATIC $<TARGET_OBJECTS:snug_objects>)
add_library(snug_shared SHARED $<TARGET_OBJECTS:snug_objects>)
foreach(library snug_static snug_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME snug)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${CMAKE_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE PkgConfig::DEPS Threads::Threads m)
endforeach()
set_target_properties(snug_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS src/cli/*.c)
file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS src/server/*.c)
include(src/server/assets.cmake)
add_executable(snug ${cli_sources} ${server_sources} ${asset_source})
target_include_directories(snug PRIVATE src)
target_link_libraries(snug PRIVATE snug_static PkgConfig::DEPS Threads::Threads m)

include(src/cluster/mpi/module.cmake)

if(SNUG_GGML)
  include(src/backend/device/ggml/module.cmake)
endif()

foreach(example generate several_models)
  add_executable(${example} examples/${example}.c)
  target_link_libraries(${example} PRIVATE snug_shared)
endforeach()

add_executable(limits bench/limits.c)
target_link_libraries(limits PRIVATE Threads::Threads)

include(packaging/install.cmake)

if(SNUG_TESTS)
  enable_testing()
  pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
  # test_*.c are cmocka suites, and the probes are programs that pytest drives.
  file(GLOB_RECURSE test_suites CONFIGURE_DEPENDS tests/test_*.c)
  file(GLOB probes CONFIGURE_DEPENDS tests/probes/*.c)
  foreach(source ${test_suites} ${probes})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
    target_include_directories(${name} PRIVATE src)
    target_link_libraries(${name} PRIVATE snug_static PkgConfig::DEPS PkgConfig::CMOCKA m)
    if(name MATCHES "^test_")
      add_test(NAME ${name} COMMAND ${name})
    endif()
  endforeach()
  add_library(server_shim MODULE tests/server/shim.c)
  set_target_properties(server_shim PROPERTIES LIBRARY_OUTPUT_DIRECTORY tests
                                               C_VISIBILITY_PRESET default)
  # A sanitizer may call it before it has started up.
  target_compile_options(server_shim PRIVATE -fno-sanitize=all)
  add_library(linger MODULE tests/reference/linger.c)
  set_target_properties(linger PROPERTIES LIBRARY_OUTPUT_DIRECTORY tests)
endif()
