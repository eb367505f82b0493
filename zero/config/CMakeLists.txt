target_sources(czero_objects PRIVATE
    config.c
    describe.c
    fill_auto.c
    keys.c
    notes.c
    reader.c
    resolve.c
    rules.c
    scheduler.c
    settings.c
    syntax.c
    values.c
    write.c)
