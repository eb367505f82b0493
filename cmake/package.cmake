# `cpack` makes czero's .deb. The CUDA module gets its own, so that czero does not depend on CUDA.

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_MAINTAINER czero CACHE STRING "The Maintainer field of the .deb")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# "Unspecified" is CMake's name for all that is installed without a component.
set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_NAME czero)
set(CPACK_DEBIAN_UNSPECIFIED_DESCRIPTION
    "Sharded AdamW training and checkpoint tools, with the library and its headers.")
file(WRITE ${PROJECT_BINARY_DIR}/triggers "activate-noawait ldconfig\n")
set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_CONTROL_EXTRA ${PROJECT_BINARY_DIR}/triggers)
# Only the static library needs these.
set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_SUGGESTS
    "libcjson-dev, libdeflate-dev, libhdf5-dev, liburing-dev, zlib1g-dev")
if(CZ_TRAINER)
    # For --nproc, and for downloads.
    set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_DEPENDS "openmpi-bin, ca-certificates")
endif()

set(CPACK_DEBIAN_CUDA_PACKAGE_NAME czero-cuda)
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The module for NVIDIA GPUs. It needs the CUDA Toolkit's cuBLAS.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "czero (= ${PROJECT_VERSION})")

get_cmake_property(CPACK_COMPONENTS_ALL COMPONENTS)
include(CPack)
