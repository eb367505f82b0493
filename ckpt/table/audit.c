#include "ckpt/table/audit.h"

bool cz_audit_takes(cz_audit *audit)
{
    const bool takes = audit->n_ranks == 0 || audit->n_offered % audit->n_ranks == audit->rank;
    audit->n_offered++;
    audit->n_files += takes;
    return takes;
}

cz_status cz_audit_note(cz_audit *audit, cz_status status, cz_error *err)
{
    if (status == CZ_OK || status == CZ_ERR_MEMORY)
        return status;
    return cz_names_add(&audit->faults, err ? err->message : "a file is damaged", err);
}
