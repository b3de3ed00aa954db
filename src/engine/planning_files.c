/* Runs the planner for a plan's files, which count twice against the machine if they are on tmpfs.
 */
#include "engine/planning.h"

#include "engine/machine.h"
#include "os/limits.h"

TmpfsFiles planning_tmpfs_files(const snug_plan *plan) {
    TmpfsFiles files = {.read_machine = machine_read,
                        .budget_follows_machine = plan->follows_machine};
    /* A cluster or a shared engine sets its budget only when it starts, so tmpfs is ignored. */
    const bool reads_machine = plan->ranks == 1 && plan->model->engine == NULL;
    for (const snug_plan *each = plan; reads_machine && each != NULL; each = each->cotenant) {
        const Checkpoint *checkpoint = planning_checkpoint(each);
        for (uint32_t i = 0; i < checkpoint->file_count; i++) {
            const File *file = checkpoint->files[i];
            const uint64_t in_memory = size_min(os_file_memory_bytes(file->handle), file->size);
            files.bytes_in_memory += in_memory;
            files.bytes_on_disk += file->size - in_memory;
        }
    }
    return files;
}

snug_status planning_make(const snug_plan *plan, PlanInputs *inputs, Plan **made,
                          snug_error *error) {
    const TmpfsFiles files = planning_tmpfs_files(plan);
    return files.bytes_in_memory > 0
               ? plan_for_tmpfs(plan->model->ledger, inputs, &files, made, error)
               : plan_for_machine(plan->model->ledger, inputs, made, error);
}
