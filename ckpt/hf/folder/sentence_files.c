#include "ckpt/hf/folder/sentence_files.h"

#include <string.h>

#define AT_TOP(name) name, name
#define CONFIG_IN(folder) folder "/config.json", folder ".config.json"

const cz_sentence_file *cz_sentence_files(void)
{
    static const cz_sentence_file files[CZ_N_SENTENCE_ROLES + 1] = {
        [CZ_SENTENCE_MODULES] = {AT_TOP("modules.json")},
        [CZ_SENTENCE_SETTINGS] = {AT_TOP("config_sentence_transformers.json")},
        [CZ_SENTENCE_TRANSFORMER] = {AT_TOP("sentence_bert_config.json")},
        [CZ_SENTENCE_POOLING] = {CONFIG_IN(CZ_POOLING_FOLDER)},
        [CZ_SENTENCE_NORMALIZE] = {CONFIG_IN(CZ_NORMALIZE_FOLDER)},
    };
    return files;
}

cz_name cz_sentence_name_in_tag(const char *name)
{
    cz_name flat = cz_name_of("%s", name);
    char *slash = strchr(flat.text, '/');
    if (slash)
        *slash = '.';
    return flat;
}
