/* Feeds a forward pass with weights, resident or streamed. */
#include "weights/weights.h"

#include "base/size.h"
#include "weights/rows.h"

/* Resident rows are shared out between streamed pieces in multiples of this. */
#define SHARE_ROWS 256
#define GATED_TOKENS 2

static void read_ahead(weights *loaded) {
    const graph *model = loaded->model;
    read_cursor *at = &loaded->ahead;
    while (streamer_has_room(loaded->reader)) {
        /* Whether the next pass wants logits is not known yet, so stop short of its output ops. */
        if (at->op >= (at->in_next_pass ? model->first_output_op : at->pass_end)) {
            if (at->in_next_pass) {
                return;
            }
            *at = (read_cursor){.in_next_pass = true};
            continue;
        }
        if (model->ops[at->op].kind == OP_MATMUL) {
            const matrix_id id = model->ops[at->op].matmul.matrix;
            const home *place = &loaded->chosen->homes[id];
            const uint32_t first = (uint32_t)size_max(at->row, place->resident_rows);
            const uint32_t count =
                (uint32_t)size_min(place->piece_rows, model->matrices[id].rows - first);
            if (count > 0) {
                streamer_request(loaded->reader, (piece){id, first, count});
                at->row = first + count;
                continue;
            }
        }
        at->op++;
        at->row = 0;
    }
}

void weights_begin_pass(weights *loaded, uint32_t op_count) {
    if (loaded->reader != NULL) {
        loaded->ahead.in_next_pass = false;
        loaded->ahead.pass_end = op_count;
        read_ahead(loaded);
    }
}

uint64_t weights_version(const checkpoint *source) {
    uint64_t version = 0;
    for (uint32_t i = 0; i < source->file_count; i++) {
        version += (uint64_t)source->files[i]->modified_ns;
    }
    return version;
}

snug_status weights_check_files(const weights *loaded, snug_error *error) {
    TRY(mappings_check(&loaded->mapped, error));
    for (uint32_t i = 0; i < loaded->source->file_count; i++) {
        TRY(file_check_unchanged(loaded->source->files[i], error));
    }
    return loaded->version == weights_version(loaded->source)
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED, "%s was changed while in use. Reload this session too",
                      loaded->source->path);
}

typedef struct product {
    const cpu *backend;
    const weight *view;
    const matmul_input *input;
    const float *gates;
    float *out;
} product;

static void multiply_rows(const product *job, const uint8_t *rows, uint32_t first, uint32_t count) {
    const row_format *format = &job->view->format;
    /* Between them, more tokens want most rows, and share the work of unpacking those. */
    if (job->gates != NULL && job->input->path == MATMUL_FUSED &&
        job->input->tokens <= GATED_TOKENS) {
        cpu_matmul_gated(job->backend, format, job->input, rows, count, job->gates + first,
                         job->out + first, job->view->rows);
    } else {
        cpu_matmul(job->backend, format, job->input, rows, count, job->out + first,
                   job->view->rows);
    }
}

static snug_status multiply_next_piece(weights *loaded, const product *job, snug_error *error) {
    piece arrived;
    stored_rows stored;
    TRY(streamer_wait(loaded->reader, &arrived, &stored, error));
    if (job->view->layout == NULL) {
        multiply_rows(job, stored.parts[0], arrived.first, arrived.count);
    } else {
        const uint64_t fitting =
            loaded->chosen->memory.regions[REGION_STAGING] / job->view->format.bytes;
        const uint32_t step = fitting >= arrived.count
                                  ? arrived.count
                                  : (uint32_t)size_round_down(fitting, WEIGHT_ROW_STEP);
        for (uint32_t done = 0; done < arrived.count; done += step) {
            const uint32_t count = (uint32_t)size_min(step, arrived.count - done);
            rows_repack(loaded->workers, job->view, &stored, job->input->column_order,
                        arrived.first + done, count, loaded->staging);
            multiply_rows(job, loaded->staging, arrived.first + done, count);
        }
    }
    streamer_release(loaded->reader);
    read_ahead(loaded);
    return SNUG_OK;
}

snug_status weights_multiply(weights *loaded, const cpu *backend, matrix_id id,
                             const matmul_input *input, const float *gates, float *out,
                             snug_error *error) {
    const product job = {backend, &loaded->model->matrices[id], input, gates, out};
    const home *place = &loaded->chosen->homes[id];
    const uint8_t *resident = loaded->matrices[id].rows;
    const uint64_t pieces = size_div_up(job.view->rows - place->resident_rows, place->piece_rows);
    /* Resident rows go between the pieces, so that slots come free at an even pace. */
    uint32_t done = place->by_columns ? place->resident_rows : 0;
    if (done > 0) {
        cpu_matmul_by_columns(backend, &job.view->format, input, resident, done, out,
                              job.view->rows);
    }
    for (uint64_t i = 0; i <= pieces; i++) {
        const uint64_t share = place->resident_rows * (i + 1) / (pieces + 1);
        const uint32_t due = (uint32_t)(i < pieces ? size_round_down(share, SHARE_ROWS) : share);
        if (due > done) {
            multiply_rows(&job, resident + done * job.view->format.bytes, done, due - done);
            done = due;
        }
        if (i < pieces) {
            TRY(multiply_next_piece(loaded, &job, error));
        }
    }
    return SNUG_OK;
}
