# Links and installs the libraries, each shared and static. This project's programs and tests use
# the static ones, in which the internal functions are within reach.

add_library(czero SHARED $<TARGET_OBJECTS:czero_objects>)
add_library(czero_static STATIC $<TARGET_OBJECTS:czero_objects>)
target_link_libraries(czero PRIVATE ${CZ_LIBRARY_DEPENDENCIES})
target_link_libraries(czero_static PUBLIC ${CZ_LIBRARY_DEPENDENCIES})
set(libraries czero)

if(MPI_C_FOUND)
    add_library(czero_mpi SHARED core/comm/mpi.c)
    add_library(czero_mpi_static STATIC core/comm/mpi.c)
    target_link_libraries(czero_mpi PUBLIC czero PRIVATE MPI::MPI_C)
    target_link_libraries(czero_mpi_static PUBLIC czero_static PRIVATE MPI::MPI_C)
    list(APPEND libraries czero_mpi)
endif()

# libczero_mpi finds libczero beside it, also in a build that has been moved, such as a kit's.
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_RPATH_USE_ORIGIN ON)

# A wheel holds only what runs. It cannot hold links, so its libraries have no version in the name.
if(SKBUILD)
    install(TARGETS ${libraries})
    install(DIRECTORY configs DESTINATION ${SKBUILD_DATA_DIR}/share/czero)
    return()
endif()

foreach(library ${libraries})
    set_target_properties(${library} PROPERTIES
        VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
    set_target_properties(${library}_static PROPERTIES OUTPUT_NAME ${library})
    install(TARGETS ${library} EXPORT czero INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(TARGETS ${library}_static)
endforeach()
install(DIRECTORY include/czero TYPE INCLUDE)
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/czero)

# find_package(czero) gives the shared libraries, as czero::czero and czero::czero_mpi.
install(EXPORT czero NAMESPACE czero:: FILE czero-config.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/czero)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(czero-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/czero-config-version.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/czero)

# pkg-config also tells what the static library needs.
list(JOIN HDF5_C_LIBRARIES " " CZ_HDF5_LIBRARIES)
file(RELATIVE_PATH CZ_PKGCONFIG_TO_PREFIX
     ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/czero.pc.in czero.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/czero.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
