# `make deb` and `make tarball`, through CPack.
set(CPACK_PACKAGE_CONTACT "The Snug project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "${summary}")
set(CPACK_PACKAGE_DESCRIPTION
    "Snug plans every byte before it reads a weight, and streams from disk what does
not fit. It reads GGUF, safetensors and PyTorch checkpoints as they are.")
set(CPACK_PACKAGE_FILE_NAME snug-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${CMAKE_BINARY_DIR}/packages)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/generators.cmake)
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ
    GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_CORE_PACKAGE_NAME snug)
set(CPACK_DEBIAN_CORE_PACKAGE_GENERATE_SHLIBS ON)
# These are loaded on first use, so dpkg-shlibdeps does not see them.
set(CPACK_DEBIAN_CORE_PACKAGE_DEPENDS
    "libcurl4 | libcurl3-gnutls, ca-certificates, libmicrohttpd12, libedit2, libhwloc15")
set(CPACK_DEBIAN_CORE_PACKAGE_SUGGESTS snug-mpi)
set(CPACK_DEBIAN_MPI_PACKAGE_DEPENDS "snug (= ${PROJECT_VERSION}), openmpi-bin")
set(CPACK_DEBIAN_MPI_DESCRIPTION "This module lets Snug share a model between machines.")
include(CPack)
