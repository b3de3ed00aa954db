/* Feeds a forward pass with weights, resident or streamed. */
#include "weights/weights.h"

#include "base/size.h"
#include "weights/rows.h"

/* Resident rows are shared out between streamed pieces in multiples of this. */
#define SHARE_ROWS 256
#define GATED_TOKENS 2

static void read_ahead(Weights *weights) {
    const Graph *graph = weights->graph;
    ReadCursor *at = &weights->ahead;
    while (streamer_has_room(weights->streamer)) {
        /* Whether the next pass wants logits is not known yet, so stop short of its output ops. */
        if (at->op >= (at->in_next_pass ? graph->first_output_op : at->pass_end)) {
            if (at->in_next_pass) {
                return;
            }
            *at = (ReadCursor){.in_next_pass = true};
            continue;
        }
        if (graph->ops[at->op].kind == OP_MATMUL) {
            const MatrixId id = graph->ops[at->op].matmul.matrix;
            const Placement *placement = &weights->plan->placements[id];
            const uint32_t first = (uint32_t)size_max(at->row, placement->resident_rows);
            const uint32_t count =
                (uint32_t)size_min(placement->piece_rows, graph->matrices[id].rows - first);
            if (count > 0) {
                streamer_request(weights->streamer, (Piece){id, first, count});
                at->row = first + count;
                continue;
            }
        }
        at->op++;
        at->row = 0;
    }
}

void weights_begin_pass(Weights *weights, uint32_t op_count) {
    if (weights->streamer != NULL) {
        weights->ahead.in_next_pass = false;
        weights->ahead.pass_end = op_count;
        read_ahead(weights);
    }
}

uint64_t weights_version(const Checkpoint *checkpoint) {
    uint64_t version = 0;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        version += (uint64_t)checkpoint->files[i]->modified_ns;
    }
    return version;
}

snug_status weights_check_files(const Weights *weights, snug_error *error) {
    TRY(mappings_check(&weights->mapped, error));
    for (uint32_t i = 0; i < weights->checkpoint->file_count; i++) {
        TRY(file_check_unchanged(weights->checkpoint->files[i], error));
    }
    return weights->version == weights_version(weights->checkpoint)
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED, "%s was changed while in use. Reload this session too",
                      weights->checkpoint->path);
}

typedef struct Product {
    const CpuBackend *cpu;
    const Weight *weight;
    const MatmulInput *input;
    const float *gates;
    float *out;
} Product;

static void multiply_rows(const Product *job, const uint8_t *rows, uint32_t first, uint32_t count) {
    const RowFormat *format = &job->weight->format;
    /* Between them, more tokens want most rows, and share the work of unpacking those. */
    if (job->gates != NULL && job->input->path == MATMUL_FUSED &&
        job->input->tokens <= GATED_TOKENS) {
        cpu_matmul_gated(job->cpu, format, job->input, rows, count, job->gates + first,
                         job->out + first, job->weight->rows);
    } else {
        cpu_matmul(job->cpu, format, job->input, rows, count, job->out + first, job->weight->rows);
    }
}

static snug_status multiply_next_piece(Weights *weights, const Product *job, snug_error *error) {
    Piece arrived;
    StoredRows stored;
    TRY(streamer_wait(weights->streamer, &arrived, &stored, error));
    if (job->weight->layout == NULL) {
        multiply_rows(job, stored.parts[0], arrived.first, arrived.count);
    } else {
        const uint64_t fitting =
            weights->plan->memory.regions[REGION_STAGING] / job->weight->format.bytes;
        const uint32_t step = fitting >= arrived.count
                                  ? arrived.count
                                  : (uint32_t)size_round_down(fitting, WEIGHT_ROW_STEP);
        for (uint32_t done = 0; done < arrived.count; done += step) {
            const uint32_t count = (uint32_t)size_min(step, arrived.count - done);
            rows_repack(weights->pool, job->weight, &stored, job->input->column_order,
                        arrived.first + done, count, weights->staging);
            multiply_rows(job, weights->staging, arrived.first + done, count);
        }
    }
    streamer_release(weights->streamer);
    read_ahead(weights);
    return SNUG_OK;
}

snug_status weights_multiply(Weights *weights, const CpuBackend *cpu, MatrixId id,
                             const MatmulInput *input, const float *gates, float *out,
                             snug_error *error) {
    const Product job = {cpu, &weights->graph->matrices[id], input, gates, out};
    const Placement *placement = &weights->plan->placements[id];
    const uint8_t *resident = weights->matrices[id].rows;
    const uint64_t pieces =
        size_div_up(job.weight->rows - placement->resident_rows, placement->piece_rows);
    /* Resident rows go between the pieces, so that slots come free at an even pace. */
    uint32_t done = placement->by_columns ? placement->resident_rows : 0;
    if (done > 0) {
        cpu_matmul_by_columns(cpu, &job.weight->format, input, resident, done, out,
                              job.weight->rows);
    }
    for (uint64_t i = 0; i <= pieces; i++) {
        const uint64_t share = placement->resident_rows * (i + 1) / (pieces + 1);
        const uint32_t due = (uint32_t)(i < pieces ? size_round_down(share, SHARE_ROWS) : share);
        if (due > done) {
            multiply_rows(&job, resident + done * job.weight->format.bytes, done, due - done);
            done = due;
        }
        if (i < pieces) {
            TRY(multiply_next_piece(weights, &job, error));
        }
    }
    return SNUG_OK;
}
