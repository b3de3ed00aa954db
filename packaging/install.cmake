# What `make install` and the packages hold. No file names the prefix, so the tree can be moved.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "The libraries' folder, relative to the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME core)
set(summary "Runs language models inside the memory you have")
set(module_folder lib/snug) # where os_module_path looks

set_target_properties(snug_shared PROPERTIES EXPORT_NAME snug)
install(TARGETS snug)
install(TARGETS snug_shared EXPORT snug INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/snug.h TYPE INCLUDE)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
if(EXISTS "${web_notices}")
  install(FILES "${web_notices}" TYPE DOC) # the licences of the libraries in the web page
endif()
install(DIRECTORY docs examples TYPE DOC)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/snug)
install(EXPORT snug NAMESPACE snug:: FILE snug-config.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(share/snug-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_BINARY_DIR}/share/snug-config-version.cmake DESTINATION ${cmake_folder})

string(REGEX REPLACE "[^/]+" ".." prefix_from_pkgconfig "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
configure_file(packaging/snug.pc.in share/snug.pc @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/share/snug.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

function(install_emitted kind folder name)
  add_custom_command(OUTPUT share/${name} DEPENDS snug
                     COMMAND snug --emit ${kind} > share/${name}.new
                     COMMAND ${CMAKE_COMMAND} -E rename share/${name}.new share/${name})
  target_sources(manuals PRIVATE share/${name})
  install(FILES ${CMAKE_BINARY_DIR}/share/${name} DESTINATION ${CMAKE_INSTALL_DATADIR}/${folder})
endfunction()

# The program itself prints these, so a build for another CPU goes without.
if(CMAKE_CROSSCOMPILING)
  add_custom_target(manuals)
else()
  add_custom_target(manuals ALL)
  install_emitted(man man/man1 snug.1)
  install_emitted(bash bash-completion/completions snug)
  install_emitted(zsh zsh/site-functions _snug)
  install_emitted(fish fish/vendor_completions.d snug.fish)
endif()

set(CPACK_COMPONENTS_ALL core)
# Otherwise CMake pads a built file's RPATH with an empty entry, which means the working folder.
set(final_rpath BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
if(TARGET snug-mpi)
  set_target_properties(snug-mpi PROPERTIES ${final_rpath})
  install(TARGETS snug-mpi DESTINATION ${module_folder} COMPONENT mpi)
  list(APPEND CPACK_COMPONENTS_ALL mpi)
endif()

# It works with one build of ggml, at one path, so it is installed but never packaged.
if(TARGET snug-ggml)
  get_filename_component(ggml_folder "${ggml_base}" DIRECTORY)
  set_target_properties(snug-ggml PROPERTIES ${final_rpath} INSTALL_RPATH "${ggml_folder}")
  install(TARGETS snug-ggml DESTINATION ${module_folder} COMPONENT ggml)
  install(CODE "message(STATUS [[The device module uses the ggml in ${ggml_folder}: keep it]])"
          COMPONENT ggml)
endif()

include(packaging/packages.cmake)
