# Writes the files of web/ to `asset_source`, as the table that assets.h declares. This happens
# while configuring, so that clang-tidy finds the file without a build.
set(type.html "text/html; charset=utf-8")
set(type.css "text/css; charset=utf-8")
set(type.js "text/javascript; charset=utf-8")
set(type.json "application/json")
set(type.webmanifest "application/manifest+json")
set(type.svg "image/svg+xml")
set(type.png "image/png")
set(type.ico "image/x-icon")

file(GLOB web_files CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/web/*")
foreach(path ${web_files})
  get_filename_component(name "${path}" NAME)
  get_filename_component(extension "${path}" LAST_EXT)
  if(NOT DEFINED type${extension})
    continue()
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  string(MAKE_C_IDENTIFIER "file_${name}" array)
  file(READ "${path}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char ${array}[] = {${bytes}0};\n")
  string(APPEND rows "{\"/${name}\", \"${type${extension}}\", ${array}, sizeof ${array} - 1},\n")
endforeach()

set(asset_source "${CMAKE_CURRENT_BINARY_DIR}/assets.c")
file(GENERATE OUTPUT "${asset_source}" CONTENT
     "#include \"server/assets.h\"\n${arrays}const Asset server_assets[] = {\n${rows}{0}};\n")
