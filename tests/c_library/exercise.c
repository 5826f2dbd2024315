/* Calls all of ticktrim.h. Usage: exercise PROGRAM TICKS COUNT, where TICKS holds COUNT ticks as float32.
 * It prints the program's description on one line, and then writes the float32 signals of one plain stream.
 * Every other way of asking must give those signals too, or it aborts. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ticktrim.h"

static ticktrim_program *program;
static size_t count, inputs, outputs;
static float *ticks, *expected;

/* Pushes the ticks from `first` on, with a slice of work after each if `slice_ns` is not negative. */
static void check_from(ticktrim_stream *stream, size_t first, int64_t slice_ns) {
  float *signal = malloc(outputs * sizeof(float));
  for (size_t row = first; row < count; row++) {
    if (ticktrim_push(stream, ticks + row * inputs, signal) == TICKTRIM_OK)
      assert(memcmp(signal, expected + row * outputs, outputs * sizeof(float)) == 0);
    else
      assert(isnan(expected[row * outputs]));
    if (slice_ns >= 0) ticktrim_work(stream, slice_ns);
  }
  free(signal);
}

static void *on_a_thread(void *slice_ns) {
  ticktrim_stream *stream = ticktrim_new_stream(program);
  check_from(stream, 0, *(int64_t *)slice_ns);
  ticktrim_free_stream(stream);
  return NULL;
}

static void check_priming(ticktrim_stream *stream) {
  size_t window = ticktrim_window(program), history = window - 1;
  double *wide = malloc((history * inputs + 1) * sizeof(double));
  for (size_t at = 0; at < history * inputs; at++) wide[at] = ticks[at];
  assert(ticktrim_prime_f64(stream, wide, history) == TICKTRIM_OK);
  check_from(stream, history, -1);
  free(wide);

  assert(ticktrim_prime(stream, ticks, count) == TICKTRIM_OK);
  assert(ticktrim_seen(stream) == window);
  assert(ticktrim_prime(stream, ticks, window) == TICKTRIM_OK);
  float *bad = calloc(inputs, sizeof(float));
  bad[inputs - 1] = INFINITY;
  assert(ticktrim_prime(stream, bad, 1) == TICKTRIM_REFUSED);
  assert(ticktrim_prime(stream, ticks, (size_t)-1) == TICKTRIM_REFUSED);
  assert(ticktrim_push(stream, bad, NULL) == TICKTRIM_REFUSED);
  free(bad);
  check_from(stream, window, 0);
}

int main(int argc, char **argv) {
  assert(argc == 4 && ticktrim_open_program(argv[1], &program) == TICKTRIM_OK);
  count = strtoul(argv[3], NULL, 10);
  inputs = ticktrim_inputs(program);
  outputs = ticktrim_outputs(program);
  ticks = malloc(count * inputs * sizeof(float));
  expected = malloc(count * outputs * sizeof(float));
  FILE *file = fopen(argv[2], "rb");
  assert(fread(ticks, inputs * sizeof(float), count, file) == count);
  fclose(file);

  ticktrim_stream *stream = ticktrim_new_stream(program);
  for (size_t row = 0; row < count; row++) {
    float *signal = expected + row * outputs;
    if (ticktrim_push(stream, ticks + row * inputs, signal) != TICKTRIM_OK)
      for (size_t at = 0; at < outputs; at++) signal[at] = NAN;
    ticktrim_prepare(stream);
    assert(ticktrim_work(stream, INT64_MAX) == TICKTRIM_DONE);
  }
  ticktrim_reset(stream);
  assert(ticktrim_seen(stream) == 0);
  check_from(stream, 0, 300);
  check_priming(stream);
  ticktrim_free_stream(stream);

  pthread_t threads[3];
  int64_t slices_ns[3] = {-1, 0, 2000};
  for (int at = 0; at < 3; at++) pthread_create(&threads[at], NULL, on_a_thread, &slices_ns[at]);
  for (int at = 0; at < 3; at++) pthread_join(threads[at], NULL);

  printf("%s|%s|%zu|%lld", ticktrim_name(program), ticktrim_version(program), ticktrim_window(program),
         (long long)ticktrim_longest_pause_ns(program));
  for (size_t at = 0; ticktrim_input_name(program, at); at++) printf("|%s", ticktrim_input_name(program, at));
  for (size_t at = 0; ticktrim_output_name(program, at); at++) printf("|%s", ticktrim_output_name(program, at));
  printf("\n");
  fwrite(expected, outputs * sizeof(float), count, stdout);
  free(ticks);
  free(expected);
  ticktrim_close_program(program);
  ticktrim_close_program(NULL);
  ticktrim_free_stream(NULL);
}
