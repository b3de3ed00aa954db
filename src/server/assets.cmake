# Embeds the files of web/ and the page's JavaScript libraries, as the table that assets.h declares.
# Sets `asset_source` to the generated C file, and `web_notices` to the libraries' licence notices.
# The C file is written while configuring, so that clang-tidy finds it without a build.
set(SNUG_JAVASCRIPT /usr/share/javascript CACHE PATH
    "The folder that holds marked/, highlight.js/ and katex/ for the web page")

# All of highlight.js's languages together would add 700 KB to the server's resident memory.
set(highlighted_languages
    bash cmake cpp cs css diff dockerfile go haskell ini java javascript json kotlin lua makefile
    markdown perl php powershell python r ruby rust scala shell sql swift typescript xml yaml)

# Cuts the bundle in the variable `name` down to highlight.js's core and `highlighted_languages`.
function(keep_highlighted_languages name)
  set(marker "hljs.registerLanguage(\"")
  string(FIND "${${name}}" "${marker}" core_length)
  string(SUBSTRING "${${name}}" 0 ${core_length} kept)
  foreach(language ${highlighted_languages})
    string(FIND "${${name}}" "${marker}${language}\"" start)
    if(start GREATER_EQUAL 0)
      math(EXPR start "${start} + 1")
      string(SUBSTRING "${${name}}" ${start} -1 rest)
      string(FIND "${rest}" "${marker}" length)
      string(SUBSTRING "${rest}" 0 ${length} rest)
      string(APPEND kept "h${rest}")
    endif()
  endforeach()
  set(${name} "${kept}" PARENT_SCOPE)
endfunction()

# Joins the libraries into the file `bundle`, and their licences into the file `notices`. Writes
# neither if anything is missing, and the page then shows answers as plain text.
function(bundle_web_libraries bundle notices)
  file(REMOVE "${bundle}" "${notices}")
  foreach(script marked/marked.min.js highlight.js/highlight.min.js katex/katex.min.js)
    get_filename_component(library ${script} DIRECTORY)
    file(GLOB licence CONFIGURE_DEPENDS "${SNUG_JAVASCRIPT}/${library}/LICENSE*"
         "${SNUG_JAVASCRIPT}/../doc/libjs-${library}/copyright")
    if(NOT EXISTS "${SNUG_JAVASCRIPT}/${script}" OR NOT licence)
      message(WARNING "The web page will show answers as plain text, because ${SNUG_JAVASCRIPT} "
                      "lacks ${script} or its licence. Install libjs-marked, libjs-highlight.js "
                      "and libjs-katex, or set SNUG_JAVASCRIPT as docs/reference/installing.md describes.")
      return()
    endif()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${SNUG_JAVASCRIPT}/${script}")
    file(READ "${SNUG_JAVASCRIPT}/${script}" code)
    if(library STREQUAL "highlight.js")
      keep_highlighted_languages(code)
    endif()
    string(APPEND scripts "${code}\n;\n")
    list(GET licence 0 licence)
    file(READ "${licence}" text)
    string(APPEND licences "==== ${library}, which the snug program embeds ====\n\n${text}\n")
  endforeach()
  file(WRITE "${bundle}" "${scripts}")
  file(WRITE "${notices}" "${licences}")
endfunction()

function(embed_assets source)
  set(type.html "text/html; charset=utf-8")
  set(type.css "text/css; charset=utf-8")
  set(type.js "text/javascript; charset=utf-8")
  set(type.svg "image/svg+xml")
  foreach(path ${ARGN})
    get_filename_component(name "${path}" NAME)
    get_filename_component(extension "${path}" LAST_EXT)
    if(DEFINED type${extension} AND EXISTS "${path}")
      string(MAKE_C_IDENTIFIER "file_${name}" array)
      file(READ "${path}" hex HEX)
      # A string literal compiles several times faster than a list of numbers.
      string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${hex}")
      string(APPEND arrays "static const unsigned char ${array}[] = \"${bytes}\";\n")
      string(APPEND rows
             "{\"/${name}\", \"${type${extension}}\", ${array}, sizeof ${array} - 1},\n")
      string(APPEND total " + sizeof ${array}")
    endif()
  endforeach()
  file(GENERATE OUTPUT "${source}" CONTENT "#include \"server/assets.h\"\n${arrays}
const Asset server_assets[] = {\n${rows}{0}};\nconst size_t server_assets_bytes = 0${total};\n")
endfunction()

set(asset_source "${CMAKE_CURRENT_BINARY_DIR}/assets.c")
set(web_bundle "${CMAKE_CURRENT_BINARY_DIR}/web/libraries.js")
set(web_notices "${CMAKE_CURRENT_BINARY_DIR}/web/THIRD-PARTY-NOTICES")
bundle_web_libraries("${web_bundle}" "${web_notices}")
file(GLOB web_files CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/web/*")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${web_files})
embed_assets("${asset_source}" ${web_files} "${web_bundle}")
