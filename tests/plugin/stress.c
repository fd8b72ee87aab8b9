/* For the sanitizers: communicators come and go on several threads while another does all that Python does. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../tuner/nccl_tuner/plugin/live.h"
#include "host.h"

enum { THREADS = 4, ENOUGH = 5000 };
static bool steering;
static _Atomic long forced, samples, refused, running = THREADS;

static void *train(void *opaque) {
  int thread = (int)(intptr_t)opaque;
  for (int life = 0; life < 20 || (steering && (forced < ENOUGH || samples < ENOUGH)); life++) {
    struct comm *comm = host_create(4 + life % 3, 4 + thread % 2, life, 2, 16, thread);
    refused += !comm;
    for (int i = 0; comm && i < 500; i++) {
      struct call call = {(size_t)64 << i % 37, i % 97 ? "ncclFloat32" : "ncclFloat8e4m3", i % 5, i % 97 ? 4 : 1,
                          1 + !(i % 7), i == 490 && !(life % 8), i % 11 ? 0 : i == 495 ? 1 + thread : 9, {0}, {0}};
      for (int pair = 0; pair < PAIRS; pair++) call.costs[pair] = pair % 4 == 3 ? -1 : 1 + pair, call.times_us[pair] = 9;
      int pair = host_run(comm, &call);
      if (pair % 4 == 3) abort();
      forced += pair != 0;
    }
    if (comm) host_destroy(comm);
  }
  running--;
  return NULL;
}

int main(void) {
  void *library = dlopen(getenv("NCCL_TUNER_PLUGIN"), RTLD_NOW);
#define PYTHON(name, result, ...) ((result (*)(__VA_ARGS__))dlsym(library, "nccl_tuner_" name))
  if ((steering = !getenv("NCCL_TUNER_CONFIG_FILE"))) PYTHON("go_live", void, void)();
  pthread_t threads[THREADS];
  for (intptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, train, (void *)i);

  static struct status statuses[THREADS - 1];
  static uint64_t room[4096 * 6];
  for (uint32_t epoch = 1; running; epoch++) {
    uint8_t choices[CELLS];
    memset(choices, epoch % 32, sizeof choices);
    PYTHON("step", void, void)();
    PYTHON("sample", void, bool)(epoch % 4);
    samples += PYTHON("samples", int, void *)(room);
    int count = PYTHON("statuses", int, void *, int)(statuses, THREADS - 1);
    for (struct status *s = statuses; s < statuses + count && s < statuses + THREADS - 1; s++)
      PYTHON("install", void, uint64_t, uint32_t, uint64_t, uint64_t, void *)
      (s->serial, epoch, s->calls + epoch % 3, s->calls + 400, choices);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  printf("%ld %ld %ld\n", forced, samples, refused);
}
