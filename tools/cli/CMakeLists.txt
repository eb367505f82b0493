# What all programs share. It must not need the trainer.
add_library(czero_cli STATIC
    console.c
    flag_values.c
    flags.c
    help.c
    statistics.c)
target_link_libraries(czero_cli PUBLIC czero_static)
