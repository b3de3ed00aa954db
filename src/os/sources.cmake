# Sets os_sources. The headers of os/ are the same everywhere, and each system has its folders.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(os_patterns posix/*.c linux/*.c)
else()
  message(FATAL_ERROR "Snug runs on Linux, and src/os has no sources for ${CMAKE_SYSTEM_NAME}.")
endif()
list(TRANSFORM os_patterns PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
file(GLOB os_sources CONFIGURE_DEPENDS ${os_patterns})
