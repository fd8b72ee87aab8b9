/* Prints what the plugin's reader makes of NCCL_TUNER_CONFIG_FILE: a line of numbers for each row, or its error. */
#include <inttypes.h>
#include <stdio.h>

#include "fixed.h"

int main(void) {
  const struct file *file = fixed_file();
  if (*file->error) {
    fputs(file->error, stderr);
    return 1;
  }
  for (const struct row *row = file->rows; row < file->rows + file->count; row++)
    printf("%d %" PRIu64 " %" PRIu64 " %d %d %d %d %d %d\n", row->collective, row->least, row->most, row->algorithm,
           row->protocol, row->channels, row->nodes, row->ranks, row->pipe_ops);
  return 0;
}
