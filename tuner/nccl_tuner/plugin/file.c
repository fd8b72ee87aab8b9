/* Reads the fixed table. Anything doubtful is an error: a rank that skipped a row could hang the others.
 *
 * A function that returns text returns what is wrong, or null. `nccl_tuner/table.py` is the same reader in Python. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "fixed.h"
#include "names.h"

enum { MAX_FILE_BYTES = 4 * 1024 * 1024, MAX_ROWS = 10000 };
enum column { COLLECTIVE, MIN_BYTES, MAX_BYTES, ALGORITHM, PROTOCOL, CHANNELS, NODES, RANKS, PIPE_OPS, REG_BUFF };
enum { REQUIRED_COLUMNS = RANKS + 1, ALL_COLUMNS = REG_BUFF + 1 };

static const char BLANKS[] = " \t\""; /* Quotes are only trimmed: no field may hold a comma. */
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";
static const uint64_t FNV_OFFSET_BASIS = 0xcbf29ce484222325;
static const uint64_t FNV_PRIME = 0x100000001b3;

struct fields {
  const char *text[ALL_COLUMNS]; /* Null for a column that is left out. */
  int count;
};

static struct file file;

static char *trim(char *text) {
  text += strspn(text, BLANKS);
  size_t length = strlen(text);
  while (length && strchr(BLANKS, text[length - 1])) length--;
  text[length] = '\0';
  return text;
}

/* A blank line or a comment has no fields. Empty ones at the end, which spreadsheets add, are dropped. */
static const char *split_fields(char *line, struct fields *fields) {
  line[strcspn(line, "#")] = '\0';
  for (int position = 0; line; position++) {
    const char *text = trim(strsep(&line, ","));
    if (!*text) continue;
    if (position != fields->count) return "a field is empty";
    if (fields->count == ALL_COLUMNS) return "more than 10 fields";
    fields->text[fields->count++] = text;
  }
  if (fields->count > 0 && fields->count < REQUIRED_COLUMNS)
    return "expected 8 to 10 fields with commas between: "
           "collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks[,pipe_ops[,regBuff]]";
  return NULL;
}

static bool is_header(const struct fields *fields) {
  return strncasecmp(fields->text[COLLECTIVE], "collective", strlen("collective")) == 0;
}

static bool is_any(const char *text) { return !text || strcmp(text, "-1") == 0; }

static bool parse_number(const char *text, uint64_t *number) {
  bool only_digits = strspn(text, "0123456789") == strlen(text);
  if (!only_digits) return false;
  errno = 0;
  *number = strtoull(text, NULL, 10);
  return errno == 0;
}

/* A count from 0 to `largest`, or ANY. */
static bool parse_count(const char *text, uint64_t largest, int *count) {
  if (is_any(text)) {
    *count = ANY;
    return true;
  }
  uint64_t number;
  if (!parse_number(text, &number) || number > largest) return false;
  *count = (int)number;
  return true;
}

/* "the protocol must be ll, ll128 or simple". One buffer is enough, since reading stops at the first problem. */
static const char *must_be_one_of(const char *column, const char *const *names, int count) {
  static char problem[128];
  int length = snprintf(problem, sizeof problem, "the %s must be %s", column, names[0]);
  for (int i = 1; i < count; i++) {
    const char *separator = i == count - 1 ? " or " : ", ";
    length += snprintf(problem + length, sizeof problem - length, "%s%s", separator, names[i]);
  }
  return problem;
}

static const char *parse_row(const struct fields *fields, struct row *row) {
  const char *const *text = fields->text;

  row->collective = collective_named(text[COLLECTIVE]);
  if (row->collective == UNKNOWN_NAME) return must_be_one_of("collective", COLLECTIVE_NAMES, COLLECTIVES);

  if (!parse_number(text[MIN_BYTES], &row->least)) return "min_bytes must be a whole number";
  if (is_any(text[MAX_BYTES]))
    row->most = UINT64_MAX;
  else if (!parse_number(text[MAX_BYTES], &row->most))
    return "max_bytes must be a whole number or -1";
  if (row->least > row->most) return "min_bytes is over max_bytes";

  row->algorithm = algorithm_named(text[ALGORITHM]);
  if (row->algorithm == UNKNOWN_NAME) return must_be_one_of("algorithm", ALGORITHM_NAMES, ALGORITHMS);
  row->protocol = protocol_named(text[PROTOCOL]);
  if (row->protocol == UNKNOWN_NAME) return must_be_one_of("protocol", PROTOCOL_NAMES, PROTOCOLS);

  if (!parse_count(text[CHANNELS], MAX_CHANNELS, &row->channels)) return "channels must be from -1 to 64";
  if (!parse_count(text[NODES], INT_MAX, &row->nodes)) return "nodes must be a whole number or -1";
  if (!parse_count(text[RANKS], INT_MAX, &row->ranks)) return "ranks must be a whole number or -1";
  if (!parse_count(text[PIPE_OPS], INT_MAX, &row->pipe_ops)) return "pipe_ops must be a whole number or -1";
  if (!is_any(text[REG_BUFF]))
    return "regBuff must be -1: it can differ between ranks, and ranks that choose differently hang";
  return NULL;
}

/* Adds the line's row, if it has one. */
static const char *add_line(char *line) {
  struct fields fields = {0};
  const char *problem = split_fields(line, &fields);
  if (problem) return problem;
  if (fields.count == 0 || is_header(&fields)) return NULL;

  struct row row;
  problem = parse_row(&fields, &row);
  if (problem) return problem;
  if (file.count == MAX_ROWS) return "over the limit of 10000 rows";
  file.rows[file.count++] = row;
  return NULL;
}

/* Ends the first line of `text` at its LF, CR LF or CR, and returns the start of the next. */
static char *cut_line(char *text) {
  char *end = text + strcspn(text, "\r\n");
  char *next = end;
  if (*next == '\r') next++;
  if (*next == '\n') next++;
  *end = '\0';
  return next;
}

static void add_lines(char *text) {
  size_t mark_length = strlen(BYTE_ORDER_MARK);
  if (strncmp(text, BYTE_ORDER_MARK, mark_length) == 0) text += mark_length;

  for (int line_number = 1; *text; line_number++) {
    char *line = text;
    text = cut_line(line);
    const char *problem = add_line(line);
    if (problem) {
      snprintf(file.error, sizeof file.error, "%.300s: line %d: %s", file.path, line_number, problem);
      return;
    }
  }
}

static uint64_t fnv1a_hash(const char *text) {
  uint64_t hash = FNV_OFFSET_BASIS;
  for (; *text; text++) hash = (hash ^ (unsigned char)*text) * FNV_PRIME;
  return hash;
}

/* `text` has room for MAX_FILE_BYTES + 1. */
static const char *read_text(const char *path, char *text) {
  FILE *stream = fopen(path, "r");
  if (!stream) return strerror(errno);
  size_t size = fread(text, 1, MAX_FILE_BYTES + 1, stream);
  int error = ferror(stream) ? errno : 0;
  fclose(stream);

  if (error) return strerror(error);
  if (size > MAX_FILE_BYTES) return "over the limit of 4 MiB";
  if (size == 0) return "the file is empty, as if it were still being written";
  if (memchr(text, '\0', size)) return "not UTF-8 text";
  text[size] = '\0';
  return NULL;
}

static void read_file(void) {
  const char *path = getenv("NCCL_TUNER_CONFIG_FILE");
  if (!path || !*path) return;
  file.path = path;
  file.rows = malloc(MAX_ROWS * sizeof *file.rows);
  char *text = malloc(MAX_FILE_BYTES + 1);

  const char *problem = text && file.rows ? read_text(path, text) : strerror(ENOMEM);
  if (problem) {
    snprintf(file.error, sizeof file.error, "%.300s: %s", path, problem);
  } else {
    file.hash = fnv1a_hash(text);
    add_lines(text);
  }
  free(text);
}

const struct file *fixed_file(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_file);
  return &file;
}
