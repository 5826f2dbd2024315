/* Runs a program that `ticktrim export` wrote, with the machine code that ticktrim's server runs.
 * Link with libticktrim and libm.
 *
 * A program is read-only, and all threads may share it. A stream holds one symbol's window, and belongs to
 * one thread at a time. Only opening, closing, making and freeing call the allocator. No other function
 * allocates, locks, prints or makes a system call.
 */
#ifndef TICKTRIM_H
#define TICKTRIM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ticktrim_program ticktrim_program;
typedef struct ticktrim_stream ticktrim_stream;

typedef enum {
  TICKTRIM_OK = 0,
  TICKTRIM_WARMING_UP = 1, /* the tick entered the window, which is not full yet */
  TICKTRIM_REFUSED = 2,    /* a tick is not finite (a model may allow NaN), and nothing was changed */
  TICKTRIM_OVERFLOWED = 3, /* the tick entered the window, and the signal is not finite. Carried state restarts. */

  TICKTRIM_CANNOT_READ = 16, /* errno says why */
  TICKTRIM_NOT_A_PROGRAM = 17,
  TICKTRIM_DAMAGED = 18,
  TICKTRIM_OTHER_FORMAT = 19,    /* the program and the library come from ticktrims that do not fit together */
  TICKTRIM_OTHER_CPU = 20,       /* they were exported for different kinds of CPU */
  TICKTRIM_UNSUPPORTED_CPU = 21, /* this CPU lacks the library's instructions */
  TICKTRIM_NO_MEMORY = 22
} ticktrim_status;

typedef enum {
  TICKTRIM_DONE = -1,     /* no work is left */
  TICKTRIM_NOT_READY = 0, /* the next push would have to do some of the work that is left */
  TICKTRIM_READY = 1      /* work is left, but only later answers need it */
} ticktrim_progress;

/* A sentence for people. It is never NULL, and is not to be freed. */
const char *ticktrim_message(ticktrim_status status);

/* Programs */

/* Reads and checks the whole file, which may then change or go. On failure *program is NULL. */
ticktrim_status ticktrim_open_program(const char *path, ticktrim_program **program);
/* Free its streams first. NULL is allowed. */
void ticktrim_close_program(ticktrim_program *program);

/* Texts are UTF-8, and last until the program is closed. */
const char *ticktrim_name(const ticktrim_program *program);
/* The model's content hash, as in the server's replies and in the output of `ticktrim score`. */
const char *ticktrim_version(const ticktrim_program *program);
/* How many ticks a signal depends on. A model with carried state answers from its first tick, and this is its
 * burn-in: the server flags a signal while ticktrim_seen is less. */
size_t ticktrim_window(const ticktrim_program *program);
/* How many numbers a tick has, and a signal. */
size_t ticktrim_inputs(const ticktrim_program *program);
size_t ticktrim_outputs(const ticktrim_program *program);
/* NULL past the last one. An input's name is "" if the model does not say it. */
const char *ticktrim_input_name(const ticktrim_program *program, size_t index);
const char *ticktrim_output_name(const ticktrim_program *program, size_t index);
/* Ticks further apart than this have a trading break between them. Reset the stream there, as the server does. */
int64_t ticktrim_longest_pause_ns(const ticktrim_program *program);

/* Streams */

/* An empty stream, or NULL if there is no memory for one. */
ticktrim_stream *ticktrim_new_stream(const ticktrim_program *program);
/* NULL is allowed. */
void ticktrim_free_stream(ticktrim_stream *stream);

/* Adds a tick to the window. `signal` holds the answer only if the result is TICKTRIM_OK.
 * Either function serves any model: numbers are converted to and from the model's own precision. */
ticktrim_status ticktrim_push(ticktrim_stream *stream, const float *tick, float *signal);
ticktrim_status ticktrim_push_f64(ticktrim_stream *stream, const double *tick, double *signal);

/* Does the between-tick work, so that the next push is quickest: all of it, or about `slice_ns` of it.
 * A push does whatever it still needs, so these change when a signal comes and never what it is. */
void ticktrim_prepare(ticktrim_stream *stream);
ticktrim_progress ticktrim_work(ticktrim_stream *stream, int64_t slice_ns);

/* Starts again from `count` ticks, oldest first, of which it keeps the last window's worth.
 * It leaves the work on them for later. The result is TICKTRIM_OK or TICKTRIM_REFUSED. */
ticktrim_status ticktrim_prime(ticktrim_stream *stream, const float *ticks, size_t count);
ticktrim_status ticktrim_prime_f64(ticktrim_stream *stream, const double *ticks, size_t count);
/* Empties the window. */
void ticktrim_reset(ticktrim_stream *stream);
/* Ticks since the last reset, counting those that priming kept. */
uint64_t ticktrim_seen(const ticktrim_stream *stream);

#ifdef __cplusplus
}
#endif

#endif
