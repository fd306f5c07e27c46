/* Runs the bundle "net" on requests from standard input, each number an int64. Every buffer has
 * its exact size, so that the address sanitizer sees one byte too many. */
#define _POSIX_C_SOURCE 200112L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NET_IMPLEMENTATION
#include "net.h"

static int64_t get(void) {
  int64_t number = -1;
  return fread(&number, sizeof number, 1, stdin) ? number : -1;
}

static void put(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }

/* A size of -1 gives null. */
static void *allocate(int64_t size) {
  void *block = NULL;
  if (size < 0) return NULL;
  if (posix_memalign(&block, NET_MEM_ALIGN, (size_t)size)) abort();
  return memset(block, 0xFF, (size_t)size);
}

static void *get_bytes(size_t *size, int is_sent) {
  const int64_t wanted = get();
  void *block = allocate(wanted);
  *size = block ? (size_t)wanted : 0;
  if (block && is_sent && fread(block, 1, *size, stdin) != *size) abort();
  return block;
}

typedef struct {
  void (*task)(void *, int);
  void *job;
  int index;
  pthread_t thread;
} worker;

static void *work(void *given) {
  worker *self = given;
  self->task(self->job, self->index);
  return NULL;
}

static void spread(void *calls, void (*task)(void *, int), void *job, int count) {
  worker workers[NET_THREADS];
  ++*(int64_t *)calls;
  for (int at = 0; at < count; ++at) {
    workers[at] = (worker){.task = task, .job = job, .index = at};
    if (pthread_create(&workers[at].thread, NULL, work, &workers[at])) abort();
  }
  for (int at = 0; at < count; ++at) pthread_join(workers[at].thread, NULL);
}

static void put_outcome(const net_bundle *bundle, int code) {
  const char *message = net_bundle_message(bundle, code);
  put(code);
  put((int64_t)strlen(message));
  fputs(message, stdout);
}

int main(void) {
  net_bundle bundle;
  net_bundle_config config = {0};
  net_bundle_tensor inputs[NET_INPUT_COUNT + 1], outputs[NET_OUTPUT_COUNT + 1];
  int64_t pool_calls = 0;
  void *weights = get_bytes(&config.weights_size, 1);
  config.weights = weights;
  config.memory = get_bytes(&config.memory_size, 0);
  config.parallel_for = get() ? spread : NULL;
  config.pool = &pool_calls;
  put_outcome(&bundle, net_bundle_init(&bundle, &config));
  while (!fflush(stdout) && get() > 0) {
    for (int at = 0; at != NET_INPUT_COUNT; ++at) {
      inputs[at].rank = (int)get();
      for (int axis = 0; axis < inputs[at].rank; ++axis) inputs[at].shape[axis] = get();
      inputs[at].data = get_bytes(&inputs[at].size, 1);
    }
    for (int at = 0; at != NET_OUTPUT_COUNT; ++at) outputs[at].data = get_bytes(&outputs[at].size, 0);
    const int code = net_bundle_run(&bundle, inputs, outputs);
    put_outcome(&bundle, code);
    put(pool_calls);
    for (int at = 0; at != NET_OUTPUT_COUNT && !code; ++at) {
      put(outputs[at].rank);
      for (int axis = 0; axis < outputs[at].rank; ++axis) put(outputs[at].shape[axis]);
      if (outputs[at].data) fwrite(outputs[at].data, 1, outputs[at].size, stdout);
    }
    for (int at = 0; at != NET_INPUT_COUNT; ++at) free(inputs[at].data);
    for (int at = 0; at != NET_OUTPUT_COUNT; ++at) free(outputs[at].data);
  }
  net_bundle_free(&bundle);
  net_bundle_free(&bundle);
  free(weights);
  free(config.memory);
  return 0;
}
