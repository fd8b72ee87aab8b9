/* Indexes the fixed rows, so that a lookup is one binary search however many there are. */
#include <stdlib.h>

#include "fixed.h"

static int by_least(const void *a, const void *b) {
  uint64_t x = ((const struct span *)a)->least, y = ((const struct span *)b)->least;
  return (x > y) - (x < y);
}

bool table_build(struct table *table, const struct file *file, int collective, int nodes, int ranks) {
  struct row *rows = table->rows = calloc(file->count + 1, sizeof *rows);
  struct span *spans = table->spans = calloc(2 * file->count + 1, sizeof *spans);
  if (!rows || !spans) return false;

  int count = 0;
  for (int i = 0; i < file->count; i++) {
    struct row row = file->rows[i];
    if (row.collective != collective) continue;
    if ((row.nodes != ANY && row.nodes != nodes) || (row.ranks != ANY && row.ranks != ranks)) continue;
    spans[2 * count + 1].least = row.least;
    spans[2 * count + 2].least = row.most + 1; /* With no upper bound this wraps to 0, where a span starts anyway. */
    rows[count++] = row;
  }
  qsort(spans, 2 * count + 1, sizeof *spans, by_least);
  table->span_count = 1;
  for (int i = 1; i <= 2 * count; i++)
    if (spans[i].least != spans[table->span_count - 1].least) spans[table->span_count++] = spans[i];

  for (int i = 0; i < count; i++)
    for (size_t s = span_of(table, rows[i].least) - spans; s < table->span_count && spans[s].least <= rows[i].most; s++) {
      if (!spans[s].end) spans[s].first = i;
      spans[s].end = i + 1;
    }
  return true;
}

void table_free(struct table *table) {
  free(table->rows);
  free(table->spans);
}
