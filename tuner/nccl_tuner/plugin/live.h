/* Live mode: what the tuner, the profiler and Python share. `live.py` mirrors `status` and the constants. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "abi.h"

/* A cell is a collective and an octave of sizes. A pair is algorithm * PROTOCOLS + protocol. */
enum { OCTAVES = 41, CELLS = COLLECTIVES * OCTAVES, NO_CELL = -1, PLANS = 4 };
enum { SEEN = 1 << 30 };

#define LOAD(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define STORE(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_relaxed)

/* The octave is log2 of the nearest power of two, as in `nccl_tuner.context.locate`. */
static inline int cell_of(int collective, uint64_t bytes) {
  if (collective < 0 || collective >= COLLECTIVES || !bytes || bytes > 1ull << (OCTAVES - 1)) return NO_CELL;
  int zeros = __builtin_clzll(bytes);
  return collective * OCTAVES + 63 - zeros + (bytes << zeros > 0xb504f333f9de6484 /* √2 · 2⁶³ */);
}

/* Governs the calls numbered from `from` to before `until`. Earlier ones keep the plan before; later ones are left
 * to NCCL. Every rank numbers its calls alike, so ranks switch and lapse together without a word. */
struct plan {
  _Atomic uint64_t from, until;
  _Atomic uint32_t epoch;
  _Atomic uint8_t choices[CELLS]; /* 1 + a pair, or 0 for NCCL's own choice. */
};

/* One rank of one communicator. The lookup touches only the atomic fields; `lock` guards the rest. */
struct communicator {
  struct communicator *next;
  uint64_t serial, id, rhythm;
  int nodes, ranks, rank, holders;
  int *mask;
  bool sees_calls; /* From profiler v5. Without it, only Python can tell that a graph is being captured. */

  _Atomic uint64_t calls;
  _Atomic uint32_t offered[CELLS]; /* SEEN, and a bit for each pair that every call so far could have run. */
  _Atomic uint32_t installs, epoch;
  struct plan plans[PLANS]; /* The last two installed are read, while another is written. */
  _Atomic uint32_t connected;
  _Atomic bool captured, fp8, no_ring, sends_to_self;

  uint8_t sampled[CELLS];
  uint64_t first_in_kernel;
  int in_kernel;
};

struct status {
  uint64_t serial, id, calls, rhythm;
  int32_t nodes, ranks, rank, holders;
  uint32_t connected;
  bool captured, fp8, sends_to_self;
  uint32_t offered[CELLS];
};

extern pthread_mutex_t lock;
extern _Atomic bool live, sampling;
extern _Atomic int captures, estimates;
extern _Thread_local int own_estimates;

/* For the profiler's init, and then the tuner's on the same thread: v4 tells the tuner neither the id nor the rank. */
struct communicator *communicator_open(uint64_t id, int nodes, int ranks, int rank, int *mask, bool sees_calls);
struct communicator *communicator_adopt(void);
void communicator_release(struct communicator *communicator);

/* After a communicator's `captured` or `sends_to_self` is set. */
void stop_sampling(void);
