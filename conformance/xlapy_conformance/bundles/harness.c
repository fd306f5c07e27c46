/* Runs the bundle "net" for the conformance kit.
 *
 *   harness REQUEST REPLY [pool]
 *
 * Numbers are int64, and a block is its length and then its bytes. The request has the weights,
 * a count of runs, and each run's inputs and outputs. A tensor is its size (negative for null
 * data), its rank, its shape and a block. The reply has init's code and message. Then, for each
 * run, it has those of the run, every tensor as it is afterwards, and the guard after the memory.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NET_IMPLEMENTATION
#include "net.h"

enum { TENSOR_COUNT = NET_INPUT_COUNT + NET_OUTPUT_COUNT };

typedef struct {
  uint8_t *allocation, *bytes;
  size_t length;
} block;

static FILE *request, *reply;

static void require(int holds, const char *doing) {
  if (holds) return;
  fprintf(stderr, "the harness failed while %s\n", doing);
  exit(1);
}

static block allocate(size_t length) {
  block made = {(uint8_t *)malloc(length + NET_MEM_ALIGN), NULL, length};
  require(made.allocation != NULL, "allocating");
  made.bytes = made.allocation + (0 - (uintptr_t)made.allocation) % NET_MEM_ALIGN;
  return made;
}

static int64_t read_number(void) {
  int64_t number = 0;
  require(fread(&number, sizeof number, 1, request) == 1, "reading");
  return number;
}

static block read_block(void) {
  const block read = allocate((size_t)read_number());
  require(fread(read.bytes, 1, read.length, request) == read.length, "reading");
  return read;
}

static void write_number(int64_t number) {
  require(fwrite(&number, sizeof number, 1, reply) == 1, "writing");
}

static void write_block(const void *bytes, size_t length) {
  write_number((int64_t)length);
  require(fwrite(bytes, 1, length, reply) == length, "writing");
}

static void write_code(const net_bundle *bundle, int code) {
  const char *message = net_bundle_message(bundle, code);
  write_number(code);
  write_block(message, strlen(message));
}

typedef struct {
  pthread_t thread;
  void (*task)(void *job, int index);
  void *job;
  int index;
} worker;

static void *work(void *given) {
  const worker *own = (const worker *)given;
  own->task(own->job, own->index);
  return NULL;
}

static void spread(void *pool, void (*task)(void *job, int index), void *job, int count) {
  worker workers[NET_THREADS];
  (void)pool;
  require(count <= NET_THREADS, "taking more tasks than NET_THREADS");
  for (int at = count - 1; at >= 0; --at) {
    workers[at].task = task;
    workers[at].job = job;
    workers[at].index = at;
    require(!pthread_create(&workers[at].thread, NULL, work, &workers[at]), "starting a thread");
  }
  for (int at = 0; at < count; ++at) pthread_join(workers[at].thread, NULL);
}

static void run(net_bundle *bundle) {
  net_bundle_tensor tensors[TENSOR_COUNT + 1];
  block blocks[TENSOR_COUNT + 1];
  memset(tensors, 0, sizeof tensors);
  for (int at = 0; at != TENSOR_COUNT; ++at) {
    const int64_t size = read_number();
    tensors[at].rank = (int)read_number();
    require(tensors[at].rank <= NET_MAX_RANK, "reading a rank above NET_MAX_RANK");
    for (int axis = 0; axis < tensors[at].rank; ++axis) tensors[at].shape[axis] = read_number();
    blocks[at] = read_block();
    tensors[at].data = size < 0 ? NULL : blocks[at].bytes;
    tensors[at].size = size < 0 ? 0 : (size_t)size;
  }
  write_code(bundle, net_bundle_run(bundle, tensors, tensors + NET_INPUT_COUNT));
  for (int at = 0; at != TENSOR_COUNT; ++at) {
    write_number(tensors[at].rank);
    for (int axis = 0; axis < tensors[at].rank; ++axis) write_number(tensors[at].shape[axis]);
    write_block(blocks[at].bytes, blocks[at].length);
    free(blocks[at].allocation);
  }
}

int main(int argc, char **argv) {
  static net_bundle bundle;
  static net_bundle_config config;
  block weights, memory = allocate(NET_MEMORY_SIZE + (size_t)GUARD_BYTES);
  int code;
  require(argc > 2, "starting");
  require((request = fopen(argv[1], "rb")) && (reply = fopen(argv[2], "wb")), "opening its files");
  weights = read_block();
  memset(memory.bytes, POISON_BYTE, memory.length);
  config.weights = weights.bytes;
  config.weights_size = weights.length;
  config.memory = memory.bytes;
  config.memory_size = NET_MEMORY_SIZE;
  config.parallel_for = argc > 3 ? spread : NULL;
  write_code(&bundle, code = net_bundle_init(&bundle, &config));
  for (int64_t runs = code ? 0 : read_number(); runs; --runs) {
    run(&bundle);
    write_block(memory.bytes + NET_MEMORY_SIZE, GUARD_BYTES);
  }
  if (!code) net_bundle_free(&bundle);
  free(weights.allocation);
  free(memory.allocation);
  require(!fclose(request) && !fclose(reply), "closing its files");
  return 0;
}
