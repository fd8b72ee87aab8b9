/* Names as NCCL, its example tuner and this project spell them, to NCCL's numbers. */
#pragma once
#include "abi.h"

enum { UNKNOWN_NAME = -1 };

/* Each in the order of NCCL's numbers. */
static const char *const COLLECTIVE_NAMES[COLLECTIVES] = {
    "broadcast", "reduce", "allgather", "reducescatter", "allreduce",
};
static const char *const ALGORITHM_NAMES[ALGORITHMS] = {
    "tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat",
};
static const char *const PROTOCOL_NAMES[PROTOCOLS] = {"ll", "ll128", "simple"};

/* Unlike `tolower`, this does not depend on the job's locale. */
static inline char ascii_lower(char letter) {
  bool is_upper = letter >= 'A' && letter <= 'Z';
  return is_upper ? letter - 'A' + 'a' : letter;
}

/* Whether `text` is `name`, but for letter case and underscores. */
static inline bool spells(const char *text, const char *name) {
  if (!text) return false;
  for (;; text++, name++) {
    while (*text == '_') text++;
    while (*name == '_') name++;
    if (ascii_lower(*text) != *name) return false;
    if (!*name) return true;
  }
}

static inline int number_of(const char *text, const char *const *names, int count) {
  for (int number = 0; number < count; number++)
    if (spells(text, names[number])) return number;
  return UNKNOWN_NAME;
}

static inline int collective_named(const char *text) { return number_of(text, COLLECTIVE_NAMES, COLLECTIVES); }

static inline int algorithm_named(const char *text) {
  /* Before NCCL had CollNetChain, CollNetDirect was called CollNet. */
  if (spells(text, "collnet")) return COLLNET_DIRECT;
  return number_of(text, ALGORITHM_NAMES, ALGORITHMS);
}

static inline int protocol_named(const char *text) { return number_of(text, PROTOCOL_NAMES, PROTOCOLS); }
