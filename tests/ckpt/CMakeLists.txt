add_subdirectory(table)
add_subdirectory(formats)
add_subdirectory(export)
add_subdirectory(hf)
