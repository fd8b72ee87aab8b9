/* A stand-in for NCCL: it opens the plugins as NCCL does and drives them in NCCL's order, with a proxy thread for
 * each communicator. It shares no header with the plugin, and writes events by offset, so it checks the ABI too. */
#define _GNU_SOURCE
#include "host.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PUT(event, offset, type, value) memcpy((char *)(event) + (offset), &(type){value}, sizeof(type))
#define CALL(table, slot, ...) ((int (*)(__VA_ARGS__))(table)[slot])

static const char *const COLLECTIVES[] = {"Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce"};
static const char *const ALGORITHMS[] = {"TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"};
static const char *const PROTOCOLS[] = {"LL", "LL128", "SIMPLE"};
enum { CHANNELS = 3, QUEUE = 64 };

int host_mask;
_Thread_local static char logged[1024];

struct comm {
  void *tuner_library, *profiler_library, **tuner, **profiler, *tuner_context, *profiler_context;
  int profiler_version, ranks, rank, stopping;
  uint64_t sequence[5], now_ns, head, tail;
  struct kernel { void *handle; uint64_t start_ns, end_ns; } queue[QUEUE];
  pthread_t proxy;
  pthread_mutex_t lock;
  pthread_cond_t changed;
};

static void logger(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
  (void)flags, (void)file, (void)line;
  va_list arguments;
  va_start(arguments, format);
  int prefix = sprintf(logged, level == 2 ? "WARN " : "INFO ");
  vsnprintf(logged + prefix, sizeof logged - prefix, format, arguments);
  va_end(arguments);
}

const char *host_logged(void) { return logged; }

static void **open_plugin(const char *variable, const char *prefix, int version, void **library) {
  char symbol[64];
  sprintf(symbol, "%s%d", prefix, version);
  *library = version && getenv(variable) ? dlopen(getenv(variable), RTLD_NOW | RTLD_LOCAL) : NULL;
  return *library ? dlsym(*library, symbol) : NULL;
}

static void *start_event(struct comm *c, uint64_t type, void *parent, uint64_t *event) {
  void *handle = NULL;
  event[0] = c->profiler_version == 4 ? 0xabababababababull << 8 | type : type;
  PUT(event, 8, void *, parent);
  PUT(event, 16, int, c->rank);
  CALL(c->profiler, 2, void *, void **, void *)(c->profiler_context, &handle, event);
  return handle;
}

static void stop_event(struct comm *c, void *handle) {
  if (handle) CALL(c->profiler, 3, void *)(handle);
}

/* The first channel starts on time and ends early, and the last starts late and ends on time. */
static void report_kernel(struct comm *c, struct kernel kernel) {
  void *handles[CHANNELS];
  for (int i = 0; i < CHANNELS; i++) {
    uint64_t event[14] = {0};
    PUT(event, 24, uint8_t, i);
    PUT(event, 32, uint64_t, kernel.start_ns + i);
    handles[i] = start_event(c, 64, kernel.handle, event);
  }
  for (int i = 0; i < CHANNELS; i++) {
    if (handles[i]) CALL(c->profiler, 4, void *, int, void *)(handles[i], 22, &(uint64_t){kernel.end_ns + i + 1 - CHANNELS});
    stop_event(c, handles[i]);
  }
}

static void *proxy(void *opaque) {
  struct comm *c = opaque;
  pthread_mutex_lock(&c->lock);
  while (c->head < c->tail || !c->stopping) {
    if (c->head == c->tail) {
      pthread_cond_wait(&c->changed, &c->lock);
      continue;
    }
    pthread_mutex_unlock(&c->lock);
    report_kernel(c, c->queue[c->head % QUEUE]);
    pthread_mutex_lock(&c->lock);
    c->head++;
    pthread_cond_broadcast(&c->changed);
  }
  pthread_mutex_unlock(&c->lock);
  return NULL;
}

static void launch(struct comm *c, struct kernel kernel) {
  pthread_mutex_lock(&c->lock);
  while (c->tail - c->head == QUEUE) pthread_cond_wait(&c->changed, &c->lock);
  c->queue[c->tail++ % QUEUE] = kernel;
  pthread_cond_broadcast(&c->changed);
  pthread_mutex_unlock(&c->lock);
}

void host_sync(struct comm *c) {
  pthread_mutex_lock(&c->lock);
  while (c->head < c->tail) pthread_cond_wait(&c->changed, &c->lock);
  pthread_mutex_unlock(&c->lock);
}

struct comm *host_create(int tuner_version, int profiler_version, uint64_t id, int nodes, int ranks, int rank) {
  struct comm *c = malloc(sizeof *c);
  *c = (struct comm){.profiler_version = profiler_version, .ranks = ranks, .rank = rank, .now_ns = 1000000,
                     .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
  pthread_create(&c->proxy, NULL, proxy, c);
  pthread_setname_np(c->proxy, "proxy");
  *logged = 0;
  if ((c->profiler = open_plugin("NCCL_PROFILER_PLUGIN", "ncclProfiler_v", profiler_version, &c->profiler_library))) {
    if (profiler_version == 4)
      CALL(c->profiler, 1, void **, int *, const char *, uint64_t, int, int, int, void *)
      (&c->profiler_context, &host_mask, NULL, id, nodes, ranks, rank, logger);
    else
      CALL(c->profiler, 1, void **, uint64_t, int *, const char *, int, int, int, void *)
      (&c->profiler_context, id, &host_mask, NULL, nodes, ranks, rank, logger);
  }
  if (!(c->tuner = open_plugin("NCCL_TUNER_PLUGIN", "ncclTunerPlugin_v", tuner_version, &c->tuner_library))) return c;
  int domains[3] = {1, ranks, ranks};
  double constants[144] = {0};
  int failed = tuner_version == 4
                   ? CALL(c->tuner, 1, size_t, size_t, void *, void **)(ranks, nodes, logger, &c->tuner_context)
                   : CALL(c->tuner, 1, void **, uint64_t, size_t, size_t, void *, void *, void *)(
                         &c->tuner_context, id, ranks, nodes, logger, domains, constants);
  if (!failed) return c;
  c->tuner = NULL;
  host_destroy(c);
  return NULL;
}

void host_destroy(struct comm *c) {
  pthread_mutex_lock(&c->lock);
  c->stopping = 1;
  pthread_cond_broadcast(&c->changed);
  pthread_mutex_unlock(&c->lock);
  pthread_join(c->proxy, NULL);
  if (c->tuner) CALL(c->tuner, 3, void *)(c->tuner_context);
  if (c->profiler && c->profiler_context) CALL(c->profiler, 5, void *)(c->profiler_context);
  if (c->tuner_library) dlclose(c->tuner_library);
  if (c->profiler_library) dlclose(c->profiler_library);
  free(c);
}

int host_choose(struct comm *c, int collective, size_t bytes, int pipe_ops, float *costs, int *channels) {
  *channels = 0;
  if (c->tuner && CALL(c->tuner, 2, void *, int, size_t, int, void *, int, int, int, int *)(
                      c->tuner_context, collective, bytes, pipe_ops, costs, 7, 3, c->rank % 2, channels))
    abort();
  int best = -1;
  for (int pair = 0; pair < PAIRS; pair++)
    if (costs[pair] >= 0 && (best < 0 || costs[pair] < costs[best])) best = pair;
  return best;
}

int host_run(struct comm *c, const struct call *call) {
  int mask = c->profiler ? __atomic_load_n(&host_mask, __ATOMIC_RELAXED) : 0, channels;
  int sharded = call->collective == 2 || call->collective == 3;
  size_t count = call->bytes / call->width / (sharded ? c->ranks : 1);
  void *announced = NULL;
  for (int i = 0; i < call->copies && mask && c->profiler_version > 4; i++) {
    uint64_t event[14] = {0};
    PUT(event, 24, const char *, COLLECTIVES[call->collective]);
    PUT(event, 32, size_t, count);
    PUT(event, 40, const char *, call->datatype);
    PUT(event, 64, uint8_t, call->captured);
    stop_event(c, announced = start_event(c, 512, NULL, event));
  }

  float costs[PAIRS];
  memcpy(costs, call->costs, sizeof costs);
  int pair = host_choose(c, call->collective, call->bytes * call->copies, 1, costs, &channels);
  uint64_t start_ns = c->now_ns;
  c->now_ns += call->times_us[pair] * 1000;

  void *group = mask ? start_event(c, 1, NULL, (uint64_t[14]){0}) : NULL;
  for (int i = 0; i < call->copies; i++) {
    uint64_t event[14] = {0}, sequence = c->sequence[call->collective]++;
    if (!mask) continue;
    PUT(event, 24, uint64_t, sequence);
    PUT(event, 32, const char *, COLLECTIVES[call->collective]);
    PUT(event, 56, size_t, count);
    PUT(event, 72, const char *, call->datatype);
    PUT(event, 80, uint8_t, pair / 3 == 2 || pair / 3 == 3 ? 0 : CHANNELS);
    PUT(event, 88, const char *, ALGORITHMS[pair / 3]);
    PUT(event, 96, const char *, PROTOCOLS[pair % 3]);
    if (c->profiler_version > 4) PUT(event, 104, void *, group);
    void *handle = start_event(c, 2, c->profiler_version > 4 ? announced : group, event);
    if (mask & 64) launch(c, (struct kernel){handle, start_ns, c->now_ns});
    stop_event(c, handle);
  }
  if (call->send_to && mask & (4 | 64)) {
    uint64_t event[14] = {0};
    PUT(event, 56, int, call->send_to - 1);
    stop_event(c, start_event(c, 4, group, event));
  }
  stop_event(c, group);
  return pair;
}
