/* transition: the names that sparsify.c and passes.c still use */
#include "tools/sparsify/samples.h"

#define Spool SampleStore
#define spool store
#define spool_open sample_store_open
#define spool_close sample_store_close
#define Recorder Profiler
#define recorder_watcher profiler_watcher
#define recorder_sparsity profiler_sparsity
#define RECORDER_MOST_TOKENS PROFILER_MAX_TOKENS
#define Census ScoreHistogram
#define census_add histogram_add
#define census_sparsity histogram_sparsity
#define census_threshold histogram_threshold
#define census_recall histogram_recall
#define census_kept histogram_kept
#define census_cut histogram_cut
#define subject_find dense_model_init
#define subject_release dense_model_release
#define subject_predictor_share predictor_share
#define CorpusPart CorpusSplit
#define PART_FITTING SPLIT_TRAINING
#define PART_TUNING SPLIT_VALIDATION
#define PART_HELD_OUT SPLIT_TEST
#define CORPUS_MOST_CHUNK_TOKENS CORPUS_MAX_CHUNK_TOKENS
#define powerinfer_file_least_bytes powerinfer_file_min_bytes
#define FitRequest Fitting
#define StatisticsDraft FiringCountsDraft
#define statistics_exist firing_counts_exist
#define statistics_write firing_counts_write
#define statistics_publish firing_counts_publish
#define statistics_discard firing_counts_discard
