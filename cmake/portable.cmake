# What tools/scripts/wheel.sh needs of a build that is to run on other machines.

set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH OFF)

# auditwheel renames what it bundles. Under its own name, OpenMP's runtime is loaded once for both
# czero and PyTorch, whose threads would otherwise wait busily on each other's cores.
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.so.1
                OUTPUT_VARIABLE libgomp OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(REAL_PATH ${libgomp} libgomp)
install(FILES ${libgomp} TYPE LIB RENAME libgomp.so.1)
