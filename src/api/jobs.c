/* The calls that start and end a generation. The scheduler runs the passes in between. */
#include "base/sized_struct.h"
#include "engine/generation/admission.h"

static snug_status check_request(const snug_session *session, const int32_t *prompt, size_t count,
                                 const snug_generate_options *options, snug_error *error) {
    const snug_model *model = session->plan->model;
    if (count == 0) {
        return FAIL(error, SNUG_BAD_USAGE, "the prompt is empty. Give the model some text");
    }
    TRY(session_check_length(session, "prompt", count, error));
    TRY(sampler_check(options, model->graph->vocabulary, error));
    TRY(output_stream_check_options(model, options, error));
    if (options->prediction_count > PLAN_MAX_CONTEXT) {
        return FAIL(error, SNUG_BAD_USAGE, "the prediction has %zu tokens; the limit is %u",
                    options->prediction_count, PLAN_MAX_CONTEXT);
    }
    TRY(check_token_ids(model->graph, options->prediction, options->prediction_count, error));
    return check_token_ids(model->graph, prompt, count, error);
}

static void start_admitted_job(snug_job *job, const int32_t *prompt) {
    snug_session *session = job->session;
    const snug_model *model = session->plan->model;
    const uint32_t vocabulary = model->graph->vocabulary;
    job->sampler = sampler_start(&job->options, vocabulary, session->buffers.sampler_scratch);
    if (session->speculator != NULL) {
        speculator_start(session->speculator, session);
    }
    output_stream_start(&job->output, model, &job->options, &session->buffers.output,
                        job->sequence->index, prompt, job->prompt_length);
    job->read_bytes_at_start = session_runtime(session)->weights.use.read_bytes;
}

snug_status snug_job_start(snug_session *session, const int32_t *prompt, size_t count,
                           const snug_generate_options *given, snug_job **job, snug_error *error) {
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    sized_struct_copy(&options, given);
    *job = NULL;
    TRY(check_request(session, prompt, count, &options, error));
    const snug_status status = session_begin_use(session, &options.progress, error);
    if (status != SNUG_OK) {
        /* Other models' jobs free memory when they end, so SNUG_OK with no job says to retry. */
        const bool can_wait = status == SNUG_NO_FIT && engine_has_running_tenants(session->engine);
        return can_wait ? SNUG_OK : status;
    }
    const Runtime *runtime = session_runtime(session);
    if (runtime->in_flight == 0 || runtime->ranks == NULL || !runtime->ranks->is_congested) {
        *job = admission_admit(session, prompt, (uint32_t)count, &options);
    }
    if (*job != NULL) {
        start_admitted_job(*job, prompt);
    } else {
        session_end_use(session);
    }
    return SNUG_OK;
}

bool snug_job_done(const snug_job *job) {
    return job->done;
}

static bool has_only_abandoned_jobs(const snug_session *session) {
    EACH_JOB(session, job) {
        if (job->sequence != NULL && !job->abandoned) {
            return false;
        }
    }
    return true;
}

snug_status snug_job_end(snug_job *job, snug_result *result, snug_error *error) {
    snug_session *session = job->session;
    const Runtime *runtime = session_runtime(session);
    job_finish(job, SNUG_FINISH_CANCELLED);
    job->abandoned = true;
    if (session->speculator != NULL) {
        speculator_remember(session->speculator, job);
    }
    if (job->in_flight == 0 && !session->is_stepping) {
        admission_release(job);
    }
    /* If no live job is left, the caller will not step again, so drain the passes in flight. */
    while (runtime->in_flight > 0 && !session->is_stepping && has_only_abandoned_jobs(session)) {
        (void)snug_session_step(session);
    }
    job->result.disk_read_bytes = runtime->weights.use.read_bytes - job->read_bytes_at_start;
    sized_struct_copy(result, &job->result);
    const snug_status status = job->failure.status;
    return status == SNUG_OK ? status : FAIL(error, status, "%s", job->failure.message);
}

snug_status snug_generate(snug_session *session, const int32_t *prompt, size_t count,
                          const snug_generate_options *options, snug_result *result,
                          snug_error *error) {
    snug_job *job;
    TRY(snug_job_start(session, prompt, count, options, &job, error));
    if (job == NULL) {
        return FAIL(error, SNUG_NO_FIT,
                    "other jobs hold the session's cache or the engine's memory. End one first");
    }
    while (!job->done && snug_session_step(session)) {
    }
    return snug_job_end(job, result, error);
}
