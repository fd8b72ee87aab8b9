/* The communicators of this process, and the functions through which Python watches and steers them. */
#include "live.h"

#include <stdlib.h>
#include <string.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic bool live, sampling;
_Atomic int captures, estimates;
_Thread_local int own_estimates;

static struct communicator *communicators;
static uint64_t serials;
static _Thread_local uint64_t just_opened;

#define EACH(c) for (struct communicator *c = communicators; c; c = c->next)

static struct communicator *find(uint64_t serial) {
  EACH(c) if (c->serial == serial) return c;
  return NULL;
}

/* The first two cost little, and show captures, fp8 and first uses. Channel events wake NCCL's proxy thread. */
static void write_masks(void) {
  int mask = EVENT_COLLECTIVE | EVENT_P2P | (sampling ? EVENT_CHANNEL : 0);
  EACH(c) __atomic_store_n(c->mask, mask, __ATOMIC_RELAXED);
}

struct communicator *communicator_open(uint64_t id, int nodes, int ranks, int rank, int *mask, bool sees_calls) {
  struct communicator *c = calloc(1, sizeof *c);
  if (!c) return NULL;
  c->id = id, c->nodes = nodes, c->ranks = ranks, c->rank = rank, c->mask = mask, c->sees_calls = sees_calls;
  c->holders = 1;
  pthread_mutex_lock(&lock);
  c->serial = just_opened = ++serials;
  c->next = communicators;
  communicators = c;
  write_masks();
  pthread_mutex_unlock(&lock);
  return c;
}

struct communicator *communicator_adopt(void) {
  pthread_mutex_lock(&lock);
  struct communicator *c = find(just_opened);
  if (c) c->holders++;
  just_opened = 0;
  pthread_mutex_unlock(&lock);
  return c;
}

void communicator_release(struct communicator *c) {
  if (!c) return;
  pthread_mutex_lock(&lock);
  if (!--c->holders) {
    struct communicator **link = &communicators;
    while (*link != c) link = &(*link)->next;
    *link = c->next;
    free(c);
  }
  pthread_mutex_unlock(&lock);
}

EXPORT void nccl_tuner_go_live(void) { live = true; }

/* Folds each call count into a hash. Ranks have equal hashes only if their counts were equal at every step. */
EXPORT void nccl_tuner_step(void) {
  pthread_mutex_lock(&lock);
  EACH(c) c->rhythm = c->rhythm * 0x9e3779b97f4a7c15 + LOAD(c->calls);
  pthread_mutex_unlock(&lock);
}

/* NCCL finds a kernel's timestamps by counting work on the host and on the GPU. Graph replays and sends to self are
 * counted only on the GPU, after which the proxy thread can wait for good on a sampled kernel, and block the
 * communicator's destruction. The mask is the whole process's, so one such communicator ends all sampling. */
EXPORT void nccl_tuner_sample(bool on) {
  pthread_mutex_lock(&lock);
  on &= !captures;
  EACH(c) {
    on &= !LOAD(c->captured) && !LOAD(c->sends_to_self);
    memset(c->sampled, 0, sizeof c->sampled);
  }
  sampling = on;
  write_masks();
  pthread_mutex_unlock(&lock);
}

void stop_sampling(void) {
  if (LOAD(sampling)) nccl_tuner_sample(false);
}

/* +1 before this thread asks NCCL to estimate a time, and -1 after. Other ranks may not be asking. */
EXPORT void nccl_tuner_estimate(int change) {
  own_estimates += change;
  estimates += change;
}

/* +1 before a CUDA graph's capture and -1 after it. */
EXPORT void nccl_tuner_capture(int change) {
  pthread_mutex_lock(&lock);
  captures += change;
  sampling = false;
  write_masks();
  pthread_mutex_unlock(&lock);
}

/* Returns how many communicators there are, which may be more than `room`. */
EXPORT int nccl_tuner_statuses(struct status *out, int room) {
  int count = 0;
  pthread_mutex_lock(&lock);
  EACH(c) {
    if (count++ >= room) continue;
    *out = (struct status){c->serial, c->id, LOAD(c->calls), c->rhythm, c->nodes, c->ranks, c->rank, c->holders,
                           LOAD(c->connected), LOAD(c->captured), LOAD(c->fp8), LOAD(c->sends_to_self), {0}};
    for (int cell = 0; cell < CELLS; cell++) out->offered[cell] = LOAD(c->offered[cell]);
    out++;
  }
  pthread_mutex_unlock(&lock);
  return count;
}

EXPORT void nccl_tuner_install(uint64_t serial, uint32_t epoch, uint64_t from, uint64_t until, const uint8_t *choices) {
  pthread_mutex_lock(&lock);
  struct communicator *c = find(serial);
  if (c) {
    uint32_t installs = LOAD(c->installs) + 1;
    struct plan *plan = &c->plans[installs % PLANS];
    STORE(plan->from, from);
    STORE(plan->until, until);
    STORE(plan->epoch, epoch);
    for (int cell = 0; cell < CELLS; cell++) STORE(plan->choices[cell], choices[cell]);
    atomic_store_explicit(&c->installs, installs, memory_order_release);
  }
  pthread_mutex_unlock(&lock);
}
