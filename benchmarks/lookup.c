/* Nanoseconds per getCollInfo through the built library, at random sizes. Usage: lookup LIBRARY empty|fixed|live */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "../tuner/nccl_tuner/plugin/live.h"

enum { SIZES = 1 << 16, PASSES = 200 };

static int empty(void *c, int collective, size_t bytes, int ops, float *costs, int a, int p, int r, int *channels) {
  (void)c, (void)collective, (void)bytes, (void)ops, (void)costs, (void)a, (void)p, (void)r, (void)channels;
  return 0;
}

int main(int argc, char **argv) {
  void *library = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL, *context, *profiled;
  if (!library) return 1;
  const struct tuner_v6 *tuner = dlsym(library, "ncclTunerPlugin_v6");
  int mask, channels;
  bool steered = !strcmp(argv[2], "live");
  if (steered) {
    ((void (*)(void))dlsym(library, "nccl_tuner_go_live"))();
    ((const struct profiler *)dlsym(library, "ncclProfiler_v5"))->init.v5(&profiled, 1, &mask, "", 2, 16, 0, NULL);
  }
  if (tuner->init(&context, 1, 16, 2, NULL, NULL, NULL)) return 1;
  uint8_t choices[CELLS];
  memset(choices, 3, sizeof choices);
  if (steered)
    ((void (*)(uint64_t, uint32_t, uint64_t, uint64_t, void *))dlsym(library, "nccl_tuner_install"))(1, 1, 0, -1, choices);
  choose_fn *volatile choose = strcmp(argv[2], "empty") ? tuner->choose : empty;

  static size_t sizes[SIZES];
  for (int i = 0; i < SIZES; i++) sizes[i] = 1024 + ((size_t)rand() >> rand() % 21);
  float offered[21], costs[21];
  for (int pair = 0; pair < 21; pair++) offered[pair] = pair < 6 ? 10 : -1;
  long forced = 0;
  struct timespec start, end;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  for (int i = 0; i < SIZES * PASSES; i++) {
    memcpy(costs, offered, sizeof costs);
    choose(context, ALLREDUCE, sizes[i % SIZES], 1, costs, 7, 3, 0, &channels);
    forced += costs[2] == 0;
  }
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / SIZES / PASSES);
  return forced != (choose == empty ? 0 : SIZES * PASSES);
}
