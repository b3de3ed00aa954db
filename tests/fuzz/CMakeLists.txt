# One libFuzzer program holds every target. It is a project of its own, because it needs clang and
# only the modules that parse.
cmake_minimum_required(VERSION 3.18)
project(snug_fuzz LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(OPTIMIZE -O1 CACHE STRING "-O0 builds faster, which suits a short run")
get_filename_component(root ../.. ABSOLUTE)

find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET yajl libpcre2-8 libutf8proc nettle)
pkg_check_modules(LOADED REQUIRED hwloc libmicrohttpd)

# These folders go into an archive, from which the linker takes only what the targets call.
set(patterns api base chat engine format grammar graph jinja model quant sampling server tokenizer)
list(TRANSFORM patterns REPLACE ".+" "${root}/src/\\0/*.c")
file(GLOB_RECURSE parsers CONFIGURE_DEPENDS ${patterns})
include(${root}/src/os/sources.cmake)
file(GLOB targets CONFIGURE_DEPENDS *.c)

add_library(parsers STATIC ${parsers} ${os_sources})
add_executable(fuzzer ${targets})
target_include_directories(parsers PUBLIC ${root}/include ${root}/src ${LOADED_INCLUDE_DIRS})
# GCC defines __SANITIZE_ADDRESS__ by itself. The limits are lowered, so that an input which
# reaches one is quick, and only work that no limit counts looks like a hang.
target_compile_definitions(parsers PUBLIC _GNU_SOURCE _FILE_OFFSET_BITS=64 __SANITIZE_ADDRESS__=1
                           SNUG_FUZZING JINJA_MAX_STEPS=100000 SCHEMA_MAX_STEPS=1000000)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(parsers PUBLIC -Wall -Wextra -Werror ${OPTIMIZE} -gline-tables-only
                       ${sanitizers})
target_link_options(fuzzer PRIVATE ${sanitizers})
target_link_libraries(parsers PUBLIC PkgConfig::DEPS m)
target_link_libraries(fuzzer PRIVATE parsers)

# Coverage of the harness would only mislead the search.
set_source_files_properties(${targets} PROPERTIES COMPILE_OPTIONS "-fno-sanitize=fuzzer,fuzzer-no-link")
