#pragma once
#include <stddef.h>
#include <stdint.h>

enum { PAIRS = 21 };

/* `copies` equal collectives in one group. Costs and times are by algorithm * 3 + protocol. */
struct call {
  size_t bytes;
  const char *datatype;
  int collective, width, copies, captured;
  int send_to; /* 1 + the peer of a send in the same group, or 0. */
  float costs[PAIRS], times_us[PAIRS];
};

/* A version of 0 leaves that plugin out. Returns null if the tuner's init fails. */
struct comm *host_create(int tuner_version, int profiler_version, uint64_t id, int nodes, int ranks, int rank);
void host_destroy(struct comm *comm);

/* Both return the pair that would run. `host_choose` only asks the tuner. */
int host_choose(struct comm *comm, int collective, size_t bytes, int pipe_ops, float *costs, int *channels);
int host_run(struct comm *comm, const struct call *call);
void host_sync(struct comm *comm);
