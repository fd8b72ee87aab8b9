/* The profiler half: what really ran, and for how long on the GPU.
 *
 * Samples live in a ring. The handle that NCCL holds is a ticket, never a pointer, so an event that comes after
 * its slot was reused or its communicator destroyed finds nothing and harms nothing. */
#include <stdlib.h>
#include <string.h>

#include "live.h"
#include "names.h"

enum { SLOTS = 4096, SAMPLES_PER_CELL = 16 };

struct sample { /* `live.py` mirrors this. */
  uint64_t serial, sequence, bytes, started_ns, ended_ns;
  uint32_t epoch;
  int16_t collective, pair;
};

static struct slot {
  uint64_t ticket;
  int channels, started, ended;
  struct sample sample;
} slots[SLOTS];
static uint64_t tickets;

static struct slot *slot_of(uint64_t ticket) {
  return ticket && slots[ticket % SLOTS].ticket == ticket ? &slots[ticket % SLOTS] : NULL;
}

/* ncclBfloat16, ncclFloat8e4m3 and so on. Uint8 is "Unknown". */
static size_t width_of(const char *datatype) {
  const char *bits = datatype ? strpbrk(datatype, "123456789") : NULL;
  return bits ? strtoul(bits, NULL, 10) / 8 : 1;
}

static bool reduces_fp8(const char *name, const char *datatype) {
  if (!datatype || !strstr(datatype, "Float8")) return false;
  int collective = collective_named(name);
  return collective == ALLREDUCE || collective == REDUCESCATTER;
}

/* This comes before the lookup, and at the same call on every rank, so the lookup may act on it at once. */
static void on_call(struct communicator *c, const struct event *event) {
  if (c->ranks > 8 && reduces_fp8(event->call.name, event->call.datatype)) STORE(c->no_ring, true);
  if (event->call.captured) STORE(c->captured, true), stop_sampling();
}

/* Operations that share a kernel were tuned by their summed size, and share timestamps. Needs the lock. */
static bool alone_in_kernel(struct communicator *c, bool grouped) {
  if (!grouped || !c->in_kernel++) return true;
  struct slot *first = slot_of(c->first_in_kernel);
  if (first) first->ticket = 0;
  return false;
}

static uint64_t on_collective(struct communicator *c, const struct event *event, bool grouped) {
  int algorithm = algorithm_named(event->collective.algorithm);
  if (reduces_fp8(event->collective.name, event->collective.datatype)) STORE(c->fp8, true);
  /* An algorithm's first use connects peers, so its time says nothing. */
  bool warm = algorithm >= 0 && LOAD(c->connected) >> algorithm & 1;
  if (algorithm >= 0 && !warm) atomic_fetch_or(&c->connected, 1u << algorithm);
  if (!LOAD(sampling) || LOAD(c->captured)) return 0;

  int collective = collective_named(event->collective.name), protocol = protocol_named(event->collective.protocol);
  uint64_t bytes = event->collective.count * width_of(event->collective.datatype);
  if (collective == ALLGATHER || collective == REDUCESCATTER) bytes *= c->ranks;
  int cell = cell_of(collective, bytes);

  uint64_t ticket = 0;
  pthread_mutex_lock(&lock);
  if (alone_in_kernel(c, grouped) && warm && protocol >= 0 && cell != NO_CELL && c->sampled[cell] < SAMPLES_PER_CELL) {
    c->sampled[cell]++;
    ticket = c->first_in_kernel = ++tickets;
    slots[ticket % SLOTS] = (struct slot){ticket, event->collective.channels, 0, 0,
                                          {c->serial, event->collective.sequence, bytes, UINT64_MAX, 0, LOAD(c->epoch),
                                           collective, algorithm * PROTOCOLS + protocol}};
  }
  pthread_mutex_unlock(&lock);
  return ticket;
}

static int start(struct communicator *c, void **handle, const struct event *event, uint64_t type, bool grouped) {
  *handle = NULL;
  if (!c) return SUCCESS;
  if (type == EVENT_CALL) on_call(c, event);
  if (type == EVENT_P2P_CALL && event->p2p_call.captured) STORE(c->captured, true), stop_sampling();
  if (type == EVENT_P2P && event->p2p.peer == c->rank) STORE(c->sends_to_self, true), stop_sampling();
  if (type == EVENT_COLLECTIVE) *handle = (void *)(uintptr_t)on_collective(c, event, grouped);
  if (type != EVENT_CHANNEL && !((type == EVENT_GROUP || type == EVENT_P2P) && LOAD(sampling))) return SUCCESS;

  pthread_mutex_lock(&lock);
  struct slot *slot;
  if (type == EVENT_GROUP) { /* One kernel's operations follow, until the next group. */
    c->in_kernel = 0, c->first_in_kernel = 0;
    *handle = (void *)(uintptr_t)++tickets;
  } else if (type == EVENT_P2P) {
    alone_in_kernel(c, true);
  } else if ((slot = slot_of((uintptr_t)event->parent))) {
    slot->started++;
    if (event->channel.started_ns < slot->sample.started_ns) slot->sample.started_ns = event->channel.started_ns;
    *handle = event->parent;
  }
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

static int start_v4(void *c, void **handle, const struct event *event) {
  return start(c, handle, event, event->type.v4, event->parent);
}

static int start_v5(void *c, void **handle, const struct event *event) {
  return start(c, handle, event, event->type.v5, event->type.v5 == EVENT_COLLECTIVE && event->collective.group);
}

static int record(void *handle, int state, const uint64_t *ended_ns) {
  if (state != STATE_CHANNEL_ENDED || !ended_ns) return SUCCESS;
  pthread_mutex_lock(&lock);
  struct slot *slot = slot_of((uintptr_t)handle);
  if (slot) {
    slot->ended++;
    if (*ended_ns > slot->sample.ended_ns) slot->sample.ended_ns = *ended_ns;
  }
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

/* A collective's stop marks the end of its enqueueing, not of its run. */
static int stop(void *handle) {
  (void)handle;
  return SUCCESS;
}

static int init_v5(void **context, uint64_t id, int *mask, const char *label, int nodes, int ranks, int rank,
                   logger_fn *log) {
  (void)label, (void)log;
  *context = live ? communicator_open(id, nodes, ranks, rank, mask, true) : NULL;
  return SUCCESS;
}

static int init_v4(void **context, int *mask, const char *label, uint64_t id, int nodes, int ranks, int rank,
                   logger_fn *log) {
  (void)label, (void)log;
  *context = live ? communicator_open(id, nodes, ranks, rank, mask, false) : NULL;
  return SUCCESS;
}

static int finalize(void *context) {
  communicator_release(context);
  return SUCCESS;
}

EXPORT const struct profiler ncclProfiler_v4 = {"nccl-tuner", {.v4 = init_v4}, start_v4, stop, record, finalize};
EXPORT const struct profiler ncclProfiler_v5 = {"nccl-tuner", {.v5 = init_v5}, start_v5, stop, record, finalize};

/* Moves the finished samples to `out`, which has room for SLOTS. CollNet announces 0 channels. */
EXPORT int nccl_tuner_samples(struct sample *out) {
  int count = 0;
  pthread_mutex_lock(&lock);
  for (struct slot *slot = slots; slot < slots + SLOTS; slot++)
    if (slot->ticket && slot->ended && slot->ended == slot->started && slot->ended >= slot->channels) {
      if (slot->sample.ended_ns > slot->sample.started_ns) out[count++] = slot->sample;
      slot->ticket = 0;
    }
  pthread_mutex_unlock(&lock);
  return count;
}
