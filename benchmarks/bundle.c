/* What a product would write around a bundle, with OpenMP for its thread pool. */
#define NET_IMPLEMENTATION
#include "net.h"

static net_bundle bundle;

static void spread(void *pool, void (*task)(void *job, int index), void *job, int count) {
  (void)pool;
#pragma omp parallel for num_threads(NET_THREADS)
  for (int index = 0; index < count; ++index) task(job, index);
}

int start(const void *weights, void *memory) {
  net_bundle_config config = {weights, NET_CONSTANT_MEM_SIZE, memory, NET_MEMORY_SIZE, spread};
  return net_bundle_init(&bundle, &config);
}

int run(const net_bundle_tensor *inputs, net_bundle_tensor *outputs) {
  return net_bundle_run(&bundle, inputs, outputs);
}
