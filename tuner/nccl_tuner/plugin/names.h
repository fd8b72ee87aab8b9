/* Names as NCCL, its example tuner and this project spell them, to NCCL's numbers. An unknown name is -1. */
#pragma once

static inline int number_of(const char *name, const char *const *known) {
  for (int i = 0; name && known[i]; i++) {
    const char *a = name, *b = known[i];
    for (; *a; a++) {
      if (*a == '_') continue;
      if ((*a >= 'A' && *a <= 'Z' ? *a + 'a' - 'A' : *a) != *b) break;
      b++;
    }
    if (!*a && !*b) return i;
  }
  return -1;
}

static inline int collective_named(const char *name) {
  static const char *const known[] = {"broadcast", "reduce", "allgather", "reducescatter", "allreduce", 0};
  return number_of(name, known);
}

static inline int algorithm_named(const char *name) {
  static const char *const known[] = {"tree", "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat",
                                      "collnet", 0};
  int number = number_of(name, known);
  return number == 7 ? 2 : number;
}

static inline int protocol_named(const char *name) {
  static const char *const known[] = {"ll", "ll128", "simple", 0};
  return number_of(name, known);
}
