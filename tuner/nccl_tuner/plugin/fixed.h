/* Fixed mode: the rows of the file that NCCL_TUNER_CONFIG_FILE names. */
#pragma once
#include "abi.h"

enum { ANY = -1 };

struct row {
  uint64_t least, most; /* Bytes, inclusive. */
  int collective, algorithm, protocol, channels, nodes, ranks, pipe_ops;
};

struct file {
  const char *path; /* Null if no file is named. */
  char error[512];  /* Empty if it was read whole. */
  uint64_t hash;
  struct row *rows;
  int count;
};

/* Read once per process, so that every communicator sees the same rows even if the file is replaced. */
const struct file *fixed_file(void);

/* One collective's rows for one shape of communicator, with sizes cut into spans at every row's ends. */
struct table {
  struct row *rows;
  struct span {
    uint64_t least;
    int first, end; /* The rows that cover this span are all in [first, end). */
  } *spans;
  size_t span_count;
};

bool table_build(struct table *table, const struct file *file, int collective, int nodes, int ranks);
void table_free(struct table *table);

static inline const struct span *span_of(const struct table *table, uint64_t bytes) {
  const struct span *span = table->spans;
  for (size_t left = table->span_count; left > 1; left -= left / 2)
    span += span[left / 2].least <= bytes ? left / 2 : 0;
  return span;
}
