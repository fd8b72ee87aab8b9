/* What NCCL 2.27.5 and later expects of a tuner (v4 to v6) and a profiler (v4 and v5).
 * Only the parts in use are declared; the assertions pin their offsets. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5 };
enum { BROADCAST, REDUCE, ALLGATHER, REDUCESCATTER, ALLREDUCE, COLLECTIVES };
enum { RING = 1, COLLNET_DIRECT = 2, ALGORITHMS = 7, PROTOCOLS = 3, MAX_CHANNELS = 64 };

enum { LEVEL_WARN = 2, LEVEL_INFO = 3, SUBSYSTEM_INIT = 1, SUBSYSTEM_TUNING = 0x40 };
typedef void logger_fn(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

/* `costs` is flat, [algorithm * protocols + protocol]. The least entry wins, and a negative one cannot run. */
typedef int choose_fn(void *context, int collective, size_t bytes, int pipe_ops, float *costs, int algorithms,
                      int protocols, int registered, int *channels);

struct tuner_v4 {
  const char *name;
  int (*init)(size_t ranks, size_t nodes, logger_fn *log, void **context);
  choose_fn *choose;
  int (*finalize)(void *context);
};

struct tuner_v6 { /* v5 is the same without the last field. */
  const char *name;
  int (*init)(void **context, uint64_t id, size_t ranks, size_t nodes, logger_fn *log, void *domains, void *constants);
  choose_fn *choose;
  int (*finalize)(void *context);
  void *chunk_size;
};

enum { EVENT_GROUP = 1, EVENT_COLLECTIVE = 2, EVENT_P2P = 4, EVENT_CHANNEL = 64, EVENT_CALL = 512 };
enum { EVENT_P2P_CALL = 1024 };
enum { STATE_CHANNEL_ENDED = 22 };

struct event {
  union {
    uint8_t v4; /* The other seven bytes are not initialised. */
    uint64_t v5;
  } type;
  void *parent;
  int rank;
  union {
    struct {
      uint64_t sequence;
      const char *name;
      const void *input, *output;
      size_t count;
      int root;
      const char *datatype;
      uint8_t channels, warps;
      const char *algorithm, *protocol;
      void *group; /* From v5. Before that, the group is the parent. */
    } collective;
    struct { /* From v5. The user's call, announced before the tuner is asked. */
      const char *name;
      size_t count;
      const char *datatype;
      int root;
      void *stream;
      bool captured;
    } call;
    struct {
      const char *name, *buffer, *datatype;
      size_t count;
      int peer;
    } p2p;
    struct { /* From v5. */
      const char *name;
      size_t count;
      const char *datatype;
      void *stream;
      bool captured;
    } p2p_call;
    struct {
      uint8_t id;
      uint64_t started_ns;
    } channel;
  };
};
_Static_assert(offsetof(struct event, collective.sequence) == 24, "the union follows the rank");
_Static_assert(offsetof(struct event, collective.group) == 104, "layout of a collective");
_Static_assert(offsetof(struct event, call.captured) == 64, "layout of a call");
_Static_assert(offsetof(struct event, p2p.peer) == 56 && offsetof(struct event, p2p_call.captured) == 56, "of a send");
_Static_assert(offsetof(struct event, channel.started_ns) == 32, "layout of a channel");

struct profiler {
  const char *name;
  union {
    int (*v4)(void **context, int *mask, const char *label, uint64_t id, int nodes, int ranks, int rank, logger_fn *);
    int (*v5)(void **context, uint64_t id, int *mask, const char *label, int nodes, int ranks, int rank, logger_fn *);
  } init;
  int (*start)(void *context, void **handle, const struct event *event);
  int (*stop)(void *handle);
  int (*record)(void *handle, int state, const uint64_t *ended_ns);
  int (*finalize)(void *context);
};
