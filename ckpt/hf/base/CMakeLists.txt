target_sources(czero_objects PRIVATE
    base.c
    check.c
    complete.c
    rivals.c
    vocabulary.c)
