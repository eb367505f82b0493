target_sources(czero_train PRIVATE
    chats.c
    python.c
    rows.c)
