# Builds the examples against an installed Snug:  cmake -S examples -B out && cmake --build out
cmake_minimum_required(VERSION 3.18)
project(generate LANGUAGES C)

find_package(snug 0.1 REQUIRED)
foreach(example generate several_models)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE snug::snug)
endforeach()
