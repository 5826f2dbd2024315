/* Usage: c_library PROGRAM TICKS GAPS. TICKS holds float32 ticks, and GAPS the int64 nanoseconds before each of the
 * last ones. The earlier ones fill the window. For each gap it prints the push's nanoseconds, and then the signal. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "ticktrim.h"

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *read_all(const char *path, size_t item_size, size_t *count) {
  FILE *file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  *count = ftell(file) / item_size;
  rewind(file);
  void *items = malloc(*count * item_size);
  assert(fread(items, item_size, *count, file) == *count);
  fclose(file);
  return items;
}

int main(int argc, char **argv) {
  ticktrim_program *program;
  assert(argc == 4 && ticktrim_open_program(argv[1], &program) == TICKTRIM_OK);
  size_t inputs = ticktrim_inputs(program), outputs = ticktrim_outputs(program), tick_count, timed_count;
  float *ticks = read_all(argv[2], inputs * sizeof(float), &tick_count);
  int64_t *gaps_ns = read_all(argv[3], sizeof(int64_t), &timed_count);
  int64_t *spent_ns = malloc(timed_count * sizeof(int64_t));
  float *signals = malloc(timed_count * outputs * sizeof(float)), signal[outputs];

  ticktrim_stream *stream = ticktrim_new_stream(program);
  for (size_t row = timed_count; row < tick_count; row++, ticks += inputs) ticktrim_push(stream, ticks, signal);
  ticktrim_prepare(stream);
  for (size_t row = 0; row < timed_count; row++, ticks += inputs) {
    int64_t arrival_ns = now_ns() + gaps_ns[row], began_ns;
    while ((began_ns = now_ns()) < arrival_ns) continue;
    ticktrim_status status = ticktrim_push(stream, ticks, signal);
    spent_ns[row] = now_ns() - began_ns;
    assert(status == TICKTRIM_OK);
    for (size_t at = 0; at < outputs; at++) signals[row * outputs + at] = signal[at];
    ticktrim_prepare(stream);
  }
  for (size_t row = 0; row < timed_count; row++) {
    printf("%lld", (long long)spent_ns[row]);
    for (size_t at = 0; at < outputs; at++) printf(" %.9g", signals[row * outputs + at]);
    printf("\n");
  }
}
