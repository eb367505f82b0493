#include "train/model/families/list.h"

#include <string.h>

const cz_family *const cz_families[] = {
    &cz_family_gpt2,   &cz_family_llama, &cz_family_qwen2,   &cz_family_qwen3, &cz_family_mistral,
    &cz_family_gemma3, &cz_family_phi3,  &cz_family_roberta, &cz_family_bert,  NULL,
};

const cz_family *cz_family_find(const char *type)
{
    for (size_t i = 0; cz_families[i]; i++) {
        if (strcmp(cz_families[i]->type, type) == 0)
            return cz_families[i];
    }
    return NULL;
}
