/* The files in which transformers keeps a tokenizer. */
#ifndef CZ_CKPT_HF_FOLDER_TOKENIZER_FILES_H
#define CZ_CKPT_HF_FOLDER_TOKENIZER_FILES_H

/* The names of all files that may belong to a tokenizer, and then NULL. */
const char *const *cz_tokenizer_file_names(void);

#endif
