/* Reads the fixed table. Anything doubtful is an error: a rank that skipped a row could hang the others. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "fixed.h"
#include "names.h"

enum { MAX_FILE_BYTES = 4 << 20, MAX_ROWS = 10000, LEAST_FIELDS = 8, MOST_FIELDS = 10 };
static const char BLANKS[] = " \t\"";

static struct file file;

static char *trim(char *text) {
  text += strspn(text, BLANKS);
  for (size_t n = strlen(text); n && strchr(BLANKS, text[n - 1]); n--) text[n - 1] = 0;
  return text;
}

static bool read_bytes(const char *text, uint64_t *value) {
  errno = 0;
  *value = strtoull(text, NULL, 10);
  return *text && !text[strspn(text, "0123456789")] && !errno;
}

/* A count from 0 to `most`, or -1 for ANY, which is also what a column left out means. */
static bool read_count(const char *text, uint64_t most, int *value) {
  uint64_t number;
  *value = ANY;
  if (!text || !strcmp(text, "-1")) return true;
  if (!read_bytes(text, &number) || number > most) return false;
  *value = (int)number;
  return true;
}

/* Adds the line's row, if it has one. Returns what is wrong with it, or null. */
static const char *read_line(char *line) {
  char *fields[MOST_FIELDS] = {0};
  int count = 0;
  line[strcspn(line, "#")] = 0;
  for (int i = 0; line; i++) {
    char *field = trim(strsep(&line, ","));
    if (!*field) continue;
    if (i != count) return "a field is empty";
    if (count == MOST_FIELDS) return "more than 10 fields";
    fields[count++] = field;
  }
  if (!count) return NULL;
  if (count < LEAST_FIELDS)
    return "expected 8 to 10 fields with commas between: "
           "collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks[,pipe_ops[,regBuff]]";
  if (!strncasecmp(fields[0], "collective", strlen("collective"))) return NULL; /* A header. */

  struct row row = {.collective = collective_named(fields[0]), .most = UINT64_MAX,
                    .algorithm = algorithm_named(fields[3]), .protocol = protocol_named(fields[4])};
  if (row.collective < 0) return "the collective must be allreduce, allgather, reducescatter, broadcast or reduce";
  if (!read_bytes(fields[1], &row.least)) return "min_bytes must be a whole number";
  if (strcmp(fields[2], "-1") && !read_bytes(fields[2], &row.most)) return "max_bytes must be a whole number or -1";
  if (row.least > row.most) return "min_bytes is over max_bytes";
  if (row.algorithm < 0) return "the algorithm must be ring, tree, collnet_direct, collnet_chain, nvls, nvls_tree or pat";
  if (row.protocol < 0) return "the protocol must be ll, ll128 or simple";
  if (!read_count(fields[5], MAX_CHANNELS, &row.channels)) return "channels must be from -1 to 64";
  if (!read_count(fields[6], INT_MAX, &row.nodes)) return "nodes must be a whole number or -1";
  if (!read_count(fields[7], INT_MAX, &row.ranks)) return "ranks must be a whole number or -1";
  if (!read_count(fields[8], INT_MAX, &row.pipe_ops)) return "pipe_ops must be a whole number or -1";
  if (fields[9] && strcmp(fields[9], "-1"))
    return "regBuff must be -1: it can differ between ranks, and ranks that choose differently hang";
  if (file.count == MAX_ROWS) return "over the limit of 10000 rows";
  file.rows[file.count++] = row;
  return NULL;
}

static const char *read_whole(char *text, size_t *size) {
  FILE *stream = fopen(file.path, "r");
  if (!stream) return strerror(errno);
  *size = fread(text, 1, MAX_FILE_BYTES + 1, stream);
  int error = ferror(stream) ? errno : 0;
  fclose(stream);
  if (error) return strerror(error);
  if (*size > MAX_FILE_BYTES) return "over the limit of 4 MiB";
  if (!*size) return "the file is empty, as if it were still being written";
  if (memchr(text, 0, *size)) return "not UTF-8 text";
  text[*size] = 0;
  return NULL;
}

static void read_file(void) {
  const char *path = getenv("NCCL_TUNER_CONFIG_FILE");
  if (!path || !*path) return;
  file.path = path;
  size_t size = 0;
  char *text = malloc(MAX_FILE_BYTES + 1);
  file.rows = malloc(MAX_ROWS * sizeof *file.rows);
  const char *problem = text && file.rows ? read_whole(text, &size) : strerror(ENOMEM);
  if (problem) {
    snprintf(file.error, sizeof file.error, "%.300s: %s", path, problem);
    free(text);
    return;
  }
  file.hash = 0xcbf29ce484222325; /* FNV-1a */
  for (size_t i = 0; i < size; i++) file.hash = (file.hash ^ (unsigned char)text[i]) * 0x100000001b3;

  char *line = text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3);
  for (int number = 1; *line && !problem; number++) {
    char *end = line + strcspn(line, "\r\n"), *next = end + (*end != 0) + (end[0] == '\r' && end[1] == '\n');
    *end = 0;
    if ((problem = read_line(line))) snprintf(file.error, sizeof file.error, "%.300s: line %d: %s", path, number, problem);
    line = next;
  }
  free(text);
}

const struct file *fixed_file(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_file);
  return &file;
}
