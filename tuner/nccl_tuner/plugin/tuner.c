/* The tuner half. Its lookup takes no lock, allocates nothing and never fails: an error would fail the collective. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "fixed.h"
#include "live.h"

#define LOG(level, ...) (log ? log(level, SUBSYSTEM_INIT | SUBSYSTEM_TUNING, __FILE__, __LINE__, __VA_ARGS__) : (void)0)

struct context {
  struct communicator *live;
  struct table fixed[COLLECTIVES];
};

static void choose_fixed(const struct table *table, size_t bytes, int pipe_ops, float *costs, int algorithms,
                         int protocols, int *channels) {
  const struct span *span = span_of(table, bytes);
  for (const struct row *row = table->rows + span->first; row < table->rows + span->end; row++) {
    if (bytes < row->least || bytes > row->most || (row->pipe_ops != ANY && row->pipe_ops != pipe_ops)) continue;
    if (row->algorithm >= algorithms || row->protocol >= protocols) continue;
    float *cost = &costs[row->algorithm * protocols + row->protocol];
    if (*cost >= 0) {
      *cost = 0;
      if (row->channels > 0) *channels = row->channels;
      return;
    }
  }
}

static void choose_live(struct communicator *c, int collective, size_t bytes, float *costs) {
  uint32_t offered = 0;
#pragma GCC unroll 21
  for (int pair = 0; pair < ALGORITHMS * PROTOCOLS; pair++) offered |= (uint32_t)(costs[pair] >= 0) << pair;
  int cell = cell_of(collective, bytes);
  if (!offered || cell == NO_CELL || (LOAD(estimates) && own_estimates)) return;

  /* NCCL lets one thread at a time use a communicator, so nothing here needs a locked instruction. */
  uint32_t before = LOAD(c->offered[cell]);
  STORE(c->offered[cell], (offered | SEEN) & (before ? before : ~0u));
  uint64_t call = LOAD(c->calls);
  STORE(c->calls, call + 1);
  if (!c->sees_calls && LOAD(captures)) STORE(c->captured, true);

  uint32_t installs = atomic_load_explicit(&c->installs, memory_order_acquire);
  struct plan *plan = &c->plans[installs % PLANS];
  if (call < LOAD(plan->from)) plan = &c->plans[(installs - 1) % PLANS];
  bool governs = call < LOAD(plan->until) && !LOAD(c->captured);
  STORE(c->epoch, governs ? LOAD(plan->epoch) : 0);

  int pair = governs ? LOAD(plan->choices[cell]) - 1 : -1;
  if (pair < 0 || pair >= ALGORITHMS * PROTOCOLS || !(offered >> pair & 1)) return;
  if (pair / PROTOCOLS == RING && collective != ALLGATHER && LOAD(c->no_ring)) return;
  costs[pair] = 0;
}

static int choose(void *opaque, int collective, size_t bytes, int pipe_ops, float *costs, int algorithms, int protocols,
                  int registered, int *channels) {
  (void)registered; /* It is local to a rank, so nothing may depend on it. */
  struct context *context = opaque;
  if (!context || collective < 0 || collective >= COLLECTIVES) return SUCCESS;
  if (!context->live)
    choose_fixed(&context->fixed[collective], bytes, pipe_ops, costs, algorithms, protocols, channels);
  else if (pipe_ops && algorithms >= ALGORITHMS && protocols == PROTOCOLS) /* With no operations, NCCL only probes. */
    choose_live(context->live, collective, bytes, costs);
  return SUCCESS;
}

static int finalize(void *opaque) {
  struct context *context = opaque;
  if (!context) return SUCCESS;
  communicator_release(context->live);
  for (int collective = 0; collective < COLLECTIVES; collective++) table_free(&context->fixed[collective]);
  free(context);
  return SUCCESS;
}

static int init_v4(size_t ranks, size_t nodes, logger_fn *log, void **out) {
  const struct file *file = fixed_file();
  *out = NULL;
  if (*file->error) {
    LOG(LEVEL_WARN, "nccl-tuner: %s", file->error);
    fprintf(stderr, "nccl-tuner: %s\n", file->error); /* NCCL shows warnings only under NCCL_DEBUG. */
    return INVALID_USAGE;
  }
  struct context *context = calloc(1, sizeof *context);
  if (!context) return SYSTEM_ERROR;
  for (int collective = 0; collective < COLLECTIVES; collective++)
    if (!table_build(&context->fixed[collective], file, collective, (int)nodes, (int)ranks)) {
      finalize(context);
      return SYSTEM_ERROR;
    }
  if (file->path)
    LOG(LEVEL_INFO, "nccl-tuner: %d rows from %s, hash %016" PRIx64, file->count, file->path, file->hash);
  else
    context->live = communicator_adopt();
  *out = context;
  return SUCCESS;
}

static int init_v5(void **out, uint64_t id, size_t ranks, size_t nodes, logger_fn *log, void *domains, void *constants) {
  (void)id, (void)domains, (void)constants;
  return init_v4(ranks, nodes, log, out);
}

EXPORT const struct tuner_v4 ncclTunerPlugin_v4 = {"nccl-tuner", init_v4, choose, finalize};
EXPORT const struct tuner_v6 ncclTunerPlugin_v5 = {"nccl-tuner", init_v5, choose, finalize, NULL};
EXPORT const struct tuner_v6 ncclTunerPlugin_v6 = {"nccl-tuner", init_v5, choose, finalize, NULL};
