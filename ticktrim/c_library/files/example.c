/* Reads one tick a line from standard input, and prints one signal a line: nan until there is one.
 *
 *     ./example [PROGRAM] < ticks.txt
 *
 * Numbers are separated by spaces or commas. PROGRAM is by default the model.program beside this executable.
 */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ticktrim.h"

/* Whether the line holds exactly `count` numbers. */
static int parse_tick(const char *line, double *tick, size_t count) {
  const char *separators = " ,\t\r\n";
  for (size_t column = 0; column < count; column++) {
    char *end;
    line += strspn(line, separators);
    tick[column] = strtod(line, &end);
    if (end == line || !strchr(separators, *end)) return 0;
    line = end;
  }
  return line[strspn(line, separators)] == '\0';
}

static void print_signal(const double *signal, size_t count, ticktrim_status status) {
  for (size_t column = 0; column < count; column++)
    printf("%.17g%c", status == TICKTRIM_OK ? signal[column] : NAN, column + 1 < count ? ' ' : '\n');
  fflush(stdout);
}

static int answer_lines(const ticktrim_program *program) {
  size_t inputs = ticktrim_inputs(program);
  size_t outputs = ticktrim_outputs(program);
  ticktrim_stream *stream = ticktrim_new_stream(program);
  double *tick = malloc(inputs * sizeof *tick);
  double *signal = malloc(outputs * sizeof *signal);
  char *line = NULL;
  size_t capacity = 0;
  int failed = !stream || !tick || !signal;
  if (failed) fprintf(stderr, "%s\n", ticktrim_message(TICKTRIM_NO_MEMORY));

  for (size_t number = 1; !failed && getline(&line, &capacity, stdin) >= 0; number++) {
    if (!parse_tick(line, tick, inputs)) {
      fprintf(stderr, "line %zu: a tick must be %zu numbers\n", number, inputs);
      failed = 1;
      break;
    }
    ticktrim_status status = ticktrim_push_f64(stream, tick, signal);
    print_signal(signal, outputs, status);
    if (status != TICKTRIM_OK && status != TICKTRIM_WARMING_UP)
      fprintf(stderr, "line %zu: %s\n", number, ticktrim_message(status));
    ticktrim_prepare(stream); /* once the signal has been used, and before the next tick */
  }

  free(line);
  free(signal);
  free(tick);
  ticktrim_free_stream(stream);
  return failed;
}

int main(int argc, char **argv) {
  char beside[4096];
  snprintf(beside, sizeof beside, "%s/model.program", dirname(argv[0]));
  const char *path = argc > 1 ? argv[1] : beside;

  ticktrim_program *program;
  ticktrim_status status = ticktrim_open_program(path, &program);
  if (status != TICKTRIM_OK) {
    fprintf(stderr, "%s: %s\n", path, status == TICKTRIM_CANNOT_READ ? strerror(errno) : ticktrim_message(status));
    return 1;
  }
  int failed = answer_lines(program);
  ticktrim_close_program(program);
  return failed;
}
